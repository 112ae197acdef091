# DPO on preference pairs, small enough for two CPU cores. Point the path at your data, or make some:
#   python jobs/dpo_data.py runs/demo-data/pairs.jsonl
#   packing plan jobs/dpo.yaml --gpu L40S --gpus 1
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  sources: [runs/demo-data/pairs.jsonl]
  holdout: 0.1
  seq_len: 1024  # each side of a pair may be this long, with the prompt
train:
  objective: dpo
  beta: 0.1
  packs_per_step: 2
  max_steps: 8
  lr: 1.0e-6
  warmup: 2
  eval_every: 1
run:
  dir: runs/dpo
