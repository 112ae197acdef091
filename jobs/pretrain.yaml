# Pre-training from random weights in two stages: the batch size ramps up, and the last fifth anneals on better data
# while the learning rate decays. Point the paths at your data. One GPU will do:
#   packing inspect jobs/pretrain.yaml --html stages.html
#   packing plan jobs/pretrain.yaml --gpu H100 --gpus 1
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # only its config and tokenizer are used
  from_scratch: true
data:
  sources:  # a weight is [[from this many tokens on, weight], ...]
    - {name: web, path: data/web, weight: [[0, 0.85], [2.4e9, 0.5]]}
    - {name: code, path: data/code, weight: [[0, 0.15], [2.4e9, 0.25]]}
    - {name: maths, path: data/maths, weight: [[0, 0], [2.4e9, 0.25]], max_epochs: 4}
  holdout: 0.001
  seq_len: 2048
train:
  packs_per_step: [[0, 64], [1e8, 128], [3e8, 256]]
  max_tokens: 3e9
  lr: 3.0e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1
  schedule: wsd
  warmup: 0.02
  decay: 0.2
  min_lr_ratio: 0.0
  z_loss: 1.0e-4
  skip_spikes: 6
  eval_every: 500
  eval_steps: 2
run:
  dir: runs/pretrain
  keep_every: 2000
