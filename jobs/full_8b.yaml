# A full fine-tune of an 8B model, sized for one node of eight 80 GB GPUs:
#   packing plan jobs/full_8b.yaml --gpu H100 --gpus 8
model:
  name: Qwen/Qwen3-8B
data:
  sources: [data/chats]
  holdout: 0.01
  seq_len: 8192
train:
  packs_per_step: 32
  epochs: 2
  lr: 1.0e-5
  eval_every: 100
  eval_steps: 4
run:
  dir: runs/full-8b
  checkpoint_every: 100
  keep_best: true
