# packing inspect THIS_FILE   shows what it will do to your data
# packing plan THIS_FILE --gpu H100 --gpus 8   models its memory, speed and hours
# packing train THIS_FILE     trains; the same command again resumes
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id or a folder
  # lora: {rank: 16}
data:
  sources:
    - path: data/  # a file, folder, glob or URI: text, chats, or prompts and completions
      # columns: {prompt: question, completion: answer}
      # weight: 0.7  # its fraction of the tokens; give one to every source or to none
  seq_len: auto  # the most tokens in a pack: 2,048, or what long chats and pairs need
  # holdout: 0.01  # rows set aside for evaluation
  # cache_dir: cache/  # keeps tokens for later epochs and runs
train:
  workers: auto  # one for each GPU, else 1
  # packs_per_step: 8  # the global batch size; gradient accumulation is automatic
  epochs: 1  # or max_steps, or max_tokens
  lr: auto  # by what trains and by the objective
run:
  dir: runs/example  # on a cluster: a URI, or a folder that every node can see
  checkpoint_every: 500  # steps, or such as 1 epoch; a checkpoint is also saved every 30 minutes
