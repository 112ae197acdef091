# `make demo`: small enough for two CPU cores.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  sources: [runs/demo-data/python.parquet]
  seq_len: 512
train:
  packs_per_step: 1
  max_steps: 12
  lr: 5.0e-5
run:
  dir: runs/demo
