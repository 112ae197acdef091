# Fine-tuning on chats in any of the formats of docs/formats.md. Point the path at your data. One GPU will do:
#   packing plan jobs/chat.yaml --gpu L40S --gpus 1
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  sources: [data/chats]
  seq_len: 4096
  cache_dir: runs/cache
train:
  packs_per_step: 8
  epochs: 2
  lr: 1.0e-4
run:
  dir: runs/chat
