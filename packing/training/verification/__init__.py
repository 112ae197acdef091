"""The work behind `packing verify`: a pack against its documents one by one, and a try of every worker."""

from packing.training.verification.compare import compare_with_separate  # noqa: F401  # TEMPORARY
from packing.training.verification.workers import check_worker  # noqa: F401  # TEMPORARY
from packing.training.verification.workers import shallow  # noqa: F401  # TEMPORARY
