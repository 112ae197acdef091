from packing.storage.retries import PROCESS  # noqa: F401  # TEMPORARY
from packing.storage.retries import Outage  # noqa: F401  # TEMPORARY
from packing.storage.retries import without_retries  # noqa: F401  # TEMPORARY

impatient = without_retries  # TEMPORARY
