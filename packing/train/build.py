"""Building the model that will train."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from packing.model.adapter import Adapter, add_adapter
from packing.model.backends import capability
from packing.model.embeddings import grow_vocabulary, set_to_mean, untrained_tokens
from packing.model.load import load_model, new_model
from packing.model.packed import PackedModel
from packing.train.job import Job
from packing.training.assemble import Blueprint, assemble
from packing.training.parallel import ParallelLayout, fill_shards
from packing.training.settings import StepSettings


@dataclass(frozen=True)
class Built:
    packed: PackedModel  # on its device; sharded under FSDP
    fresh_tokens: list[int]  # whose rows start from the mean


def build(
    job: Job,
    settings: StepSettings,
    layout: ParallelLayout,
    device: torch.device,
    dtype: torch.dtype,
    say: Callable[[str], Any],
) -> Built:
    """Under FSDP only the first rank loads weights. The others are sent their shards, a tensor at a time."""
    whole, fresh = load_whole(job, say) if not settings.sharded or dist.get_rank() == 0 else (None, [])
    if not settings.sharded:
        return Built(assemble(whole, settings, layout, dtype, capability(device)).to(device), fresh)
    shared = [fresh]
    dist.broadcast_object_list(shared)
    skeleton = Blueprint.of(job.config, job.model.source, job.model.vocab_size, shared[0]).skeleton()
    if whole is not None:
        skeleton.generation_config = whole.generation_config
    packed = assemble(skeleton, settings, layout, dtype, capability(device))
    fill_shards(skeleton, whole, device)
    return Built(packed, shared[0])


def load_whole(job: Job, say: Callable[[str], Any]) -> tuple[Any, list[int]]:
    """On the CPU, with its adapter; and the tokens whose rows start from the mean."""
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
        add_adapter(model, Adapter.of(settings.lora), fresh)
    return model, fresh
