"""From a checkpoint to a `from_pretrained` folder, an adapter or the hub.

model_folder   writes the folder: this is the entry point
shards         the weights as safetensors files, one shard in memory at a time
adapter_files  a LoRA run's adapter, as peft stores it
merge          a LoRA run's adapter merged into its base, a tensor at a time
base_weights   reading single tensors of the base model
hub            uploading a folder
model_card     the README that goes with an upload
private_paths  keeping local paths out of an upload
serving        what an export is not good for, such as an adapter that vLLM cannot load
"""
