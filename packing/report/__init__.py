"""packing.report(run_dir) gives a run's plots, and says whether the data kept up.

As a package, this also holds inspection, verification and tracing.
"""

from packing.callable_package import make_callable

make_callable(__name__, "run")
