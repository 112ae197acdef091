from packing.runtime.ray_train.process_group import make_backend_config

torch_config = make_backend_config  # TEMPORARY: use packing.runtime.ray_train.process_group.make_backend_config
