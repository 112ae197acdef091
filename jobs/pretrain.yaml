# Pre-training from random weights on a mixture. Point the paths at your data. One GPU will do:
#   packing plan jobs/pretrain.yaml --gpu H100 --gpus 1
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # only its config and tokenizer are used
  from_scratch: true
data:
  sources:
    - {name: web, path: data/web, weight: 0.8}
    - {name: code, path: data/code, weight: 0.2}
  seq_len: 2048
  packing: best_fit
train:
  packs_per_step: 256
  max_tokens: 3000000000
  lr: 3.0e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1
  schedule: wsd
  warmup: 0.02
  min_lr_ratio: 0.0
run:
  dir: runs/pretrain
