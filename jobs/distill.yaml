# Distil Qwen3-8B into Qwen3-0.6B, which has the same tokenizer. Point the path at your data.
#   packing plan jobs/distill.yaml --gpu H100 --gpus 1
model:
  name: Qwen/Qwen3-0.6B
data:
  sources: [data/chats.jsonl]
  holdout: 0.02
  seq_len: 4096
train:
  objective: distill
  teacher: Qwen/Qwen3-8B  # or a folder, a run, a checkpoint or an adapter
  reverse_kl: 0  # KL(teacher ‖ student)
  sft_weight: 0.1
  packs_per_step: 8
  eval_every: 100
  eval_on_start: true
run:
  dir: runs/distill
