# Extending an 8B model to 131,072 tokens. Sequence parallelism splits each pack over eight 80 GB GPUs:
#   packing plan jobs/long_context.yaml --gpu H100 --gpus 8
# With too few GPUs for that, `train.offload: auto` moves activations to the host. See Long context in docs/memory.md.
model:
  name: Qwen/Qwen3-8B
  overrides:
    max_position_embeddings: 131072
    rope_parameters: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}
data:
  sources: [data/books]
  seq_len: 131072
  block_bytes: 33554432  # a block should hold many packs
train:
  sequence_parallel: 8
  packs_per_step: 8
  max_tokens: 1000000000
  lr: 1.0e-5
run:
  dir: runs/long-context
  checkpoint_every: 50
