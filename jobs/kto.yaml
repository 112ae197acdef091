# KTO, small enough for two CPU cores. Point the path at rows of `prompt`, `completion` and `label`. Or make some pairs,
# which are read as a good answer and a bad one:
#   python jobs/dpo_data.py runs/demo-data/pairs.jsonl
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  sources: [runs/demo-data/pairs.jsonl]
  holdout: 0.1
  seq_len: 1024
train:
  objective: kto
  beta: 0.1
  desirable_weight: 1.0  # raise the weight of the rarer class, until the two count about alike
  undesirable_weight: 1.0
  packs_per_step: 2
  max_steps: 8
  warmup: 2
  eval_every: 4
run:
  dir: runs/kto
