# GRPO on stored rollouts, small enough for two CPU cores. Point the path at rows that have a `reward` or an `advantage`,
# or make some:
#   python jobs/grpo_data.py runs/demo-data/rollouts.jsonl
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  sources: [runs/demo-data/rollouts.jsonl]
  holdout: 0.05
  seq_len: 512
train:
  objective: grpo
  epsilon: 0.2        # the two bounds apply to rows that have `old_log_probs`
  epsilon_high: 0.28
  beta: 0.0           # above 0, a KL term keeps the model near a frozen copy of itself
  packs_per_step: 2
  max_steps: 8
  warmup: 2
  eval_every: 4
run:
  dir: runs/grpo
