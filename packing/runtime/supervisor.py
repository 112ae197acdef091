from packing.runtime.ray_train.supervisor import Supervisor  # noqa: F401  # TEMPORARY
