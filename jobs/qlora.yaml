# QLoRA on a sample of your chats, until the held-out loss stops falling. It is sized for one 24 GB GPU:
#   packing plan jobs/qlora.yaml --gpu L4 --gpus 1
model:
  name: Qwen/Qwen3-8B
  quantize: nf4
  lora: {rank: 16}
data:
  sources: [{path: data/chats, max_rows: 20000}]
  holdout: 0.02
  seq_len: 4096
train:
  packs_per_step: 4
  epochs: 3
  lr: 2.0e-4
  eval_every: 50
  early_stopping: 3
run:
  dir: runs/qlora
  keep_best: true
