# A reward model on preference pairs, small enough for two CPU cores. Point the path at your data, or make some:
#   python jobs/dpo_data.py runs/demo-data/pairs.jsonl
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  sources: [runs/demo-data/pairs.jsonl]
  holdout: 0.1
  seq_len: 1024  # each side of a pair may be this long, with the prompt
train:
  objective: reward
  center_rewards_coefficient: 0.01
  packs_per_step: 2
  max_steps: 8
  warmup: 2
  eval_every: 4
run:
  dir: runs/reward
