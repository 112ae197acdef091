# LoRA on an 8B model, sized for one or more 48 GB GPUs:
#   packing plan jobs/lora.yaml --gpu L40S --gpus 1
model:
  name: Qwen/Qwen3-8B
  lora: {rank: 16}
data:
  sources: [data/chats]
  seq_len: 4096
train:
  packs_per_step: 8
  lr: 2.0e-4
run:
  dir: runs/lora
  checkpoint_every: 100
