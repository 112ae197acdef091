"""Building the model that will train."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from packing.model.embeddings import grow_vocabulary, set_to_mean, untrained_tokens
from packing.model.load import load_model, new_model
from packing.model.packed import PackedModel
from packing.train.job import Job
from packing.train.lora import add_adapter
from packing.train.sharding import fill_shards, shard


@dataclass(frozen=True)
class Built:
    packed: PackedModel  # on its device; sharded under FSDP
    fresh_tokens: list[int]  # whose rows start from the mean


def build(job: Job, device: torch.device, dtype: torch.dtype, say: Callable[[str], Any]) -> Built:
    """Under FSDP only the first rank loads weights. The others are sent their shards, a tensor at a time."""
    sharded = job.config.train.sharding == "fsdp"
    whole, fresh = _load(job, say) if not sharded or dist.get_rank() == 0 else (None, [])
    if not sharded:
        return Built(PackedModel(_in_precision(whole, dtype)).to(device), fresh)
    shared = [fresh]
    dist.broadcast_object_list(shared)
    config = job.model.source.load_config()
    config.get_text_config().vocab_size = job.model.vocab_size
    skeleton = new_model(config, "meta", job.model.source.trust_remote_code)
    if job.config.model.lora:
        add_adapter(skeleton, job.config.model.lora, shared[0])
    if whole is not None:
        skeleton.generation_config = whole.generation_config
    packed = PackedModel(_in_precision(skeleton, dtype))
    shard(packed, device, dtype, job.config.train.shard_group)
    fill_shards(skeleton, whole, device)
    return Built(packed, shared[0])


def _load(job: Job, say: Callable[[str], Any]) -> tuple[Any, list[int]]:
    settings, source = job.config.model, job.model.source
    config = source.load_config()
    torch.manual_seed(job.config.data.seed)
    if settings.from_scratch:
        model = new_model(config, trust_remote_code=source.trust_remote_code)
    else:
        model = load_model(source.name, config, "auto", **source.options)
    fresh = list(job.model.new_tokens)
    if untrained := untrained_tokens(model, [token for token in job.spec.template_tokens if token not in fresh]):
        names = ", ".join(name for name, token in job.spec.tokenizer.added.items() if token in untrained)
        if settings.init_untrained_tokens:
            set_to_mean(model, untrained)
            fresh += untrained
            say(f"The untrained tokens {names} start from the mean embedding.")
        else:
            say(
                f"Warning: the chat template uses {names}, which this model seems never to have been trained on. "
                "That is a known cause of NaN. Set model.init_untrained_tokens=true."
            )
    grow_vocabulary(model, job.model.vocab_size, job.model.new_tokens)
    if job.spec.stop_tokens:
        own = model.generation_config.eos_token_id
        before = own if isinstance(own, list) else [] if own is None else [own]
        model.generation_config.eos_token_id = list(dict.fromkeys([*before, *job.spec.stop_tokens]))
    if settings.lora:
        torch.manual_seed(job.config.data.seed)
        add_adapter(model, settings.lora, fresh)
    return model, fresh


def _in_precision(model: Any, dtype: torch.dtype) -> Any:
    """What trains is float32, and what is frozen is in the compute precision. Buffers stay as they are."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)
    return model
