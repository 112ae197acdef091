# Questions about pictures, small enough for two CPU cores. Point the path at your data, or draw some:
#   python jobs/vision_data.py runs/demo-data/shapes
#   packing plan jobs/vision.yaml --gpu L40S --gpus 1
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  projector: full  # the tower stays frozen
data:
  sources: [runs/demo-data/shapes]
  holdout: 0.1
  seq_len: 512
  processor_kwargs: {do_image_splitting: false}  # one tile of 64 tokens for each picture, in place of up to 17
train:
  packs_per_step: 1
  max_steps: 8
  lr: 5.0e-5
  warmup: 2
  eval_steps: 2
  eval_on_start: true
run:
  dir: runs/vision
