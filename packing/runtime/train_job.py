from packing.runtime.ray_train.process_group import make_backend_config

