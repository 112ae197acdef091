"""packing.train(config, *overrides) trains a model, or resumes, and returns a `Result`.

`config` is a YAML file or a dict, and each override is a "key=value". As a package, this holds the Ray Train
job, the loop, checkpoints, evaluation and metrics.
"""

from packing.callable_package import make_callable

make_callable(__name__, "driver")
