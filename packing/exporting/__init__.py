"""From a checkpoint to a `from_pretrained` folder, an adapter or the hub.

model_folder     writes the folder: this is the entry point
mirror           before step 1: checks the model against its base, and collects what its checkpoints need for an export
proof            that check
layout           which tensors an export has: the base's, by name and shape
shards           the weights as safetensors files, one shard in memory at a time
config_files     the base's config and generation config, with the run's changes
tokenizer_files  the base's tokenizer and processor files, with the run's changes
json_files       editing such a file
adapter_files    a LoRA run's adapter, as peft stores it
merge            a LoRA run's adapter merged into its base, a tensor at a time
base_weights     single tensors of the base, as the model has them
base_files       single tensors of the base, as its files have them
hub              uploading a folder
model_card       the README that goes with an upload
private_paths    keeping local paths out of an upload
serving          what an export is not good for, such as an adapter that vLLM cannot load
"""
