# From the checkout:
#   ray job submit --runtime-env jobs/runtime_env.yaml -- python jobs/train.py CONFIG [key=value ...]
working_dir: .
excludes: ["/.?*", /data, /runs, /cache, /build, /dist, /venv, /env, /tests, /docs, /manual, /benchmarks,
  /notebooks, __pycache__, "*.egg-info", "*.parquet", "*.arrow", "*.jsonl", "*.safetensors", "*.distcp"]
env_vars:
  RAY_JOB_STOP_WAIT_TIME_S: "300"  # time to finish the step and save, where Ray would allow 3 seconds
# The nodes need the libraries, but not this project. cluster.yaml and the Dockerfile install this list,
# which has flash-attn 4.
# On another cluster, have Ray install it for each job:
# pip: jobs/requirements.txt
