"""`packing verify --cluster`: a try of the attention kernel, the network and run.dir on every worker."""

import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from transformers import PreTrainedConfig

from packing.engine.checks.hardware import hardware_notices
from packing.engine.loading.blueprint import Blueprint
from packing.model.agreement import gather_from_ranks
from packing.model.devices import compute_dtype
from packing.model.isolation.prepare import prepare
from packing.model.packed import PackedModel
from packing.storage.location import writing_to
from packing.training.job.job import Job
from packing.training.worker.context import Finished, Ready, WorkerContext
from packing.training.worker.network import bus_bandwidth, host_group

_LEAST_LAYERS = 2


@dataclass(frozen=True)
class WorkersChecked:
    """What the workers send back."""

    workers: list[dict[str, Any]]  # for each rank, its row on the page
    bytes_per_s: float | None  # of an all-reduce; None with one worker
    host_bytes_per_s: float | None  # the same in the process group that checkpoints use


def check_worker(job: Job, context: WorkerContext, device: torch.device) -> None:
    """Run on every worker in place of training.

    The isolation check runs on a few of the model's own layers with random weights, so that none are downloaded.
    """
    context.emit(Ready())
    config = job.config
    dtype = compute_dtype(config.model.dtype, device)
    source = job.model.source
    blueprint = Blueprint(keep_first_layers(source.load_config()), trust_remote_code=source.trust_remote_code)
    packed = PackedModel(blueprint.skeleton("cpu")).to(device)
    prepared = prepare(packed, config.data.seq_len, dtype, attention=config.model.attention)
    with writing_to(job.folder):
        (job.folder / f"rank-{dist.get_rank()}").write("a test", durable=True)
    for line in hardware_notices(device, dtype):
        context.log(line)

    report = {
        "host": socket.gethostname(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "dtype": str(dtype).removeprefix("torch."),
        "attention": prepared.backend.name,
        "difference": prepared.isolation.difference,
    }
    hosts = host_group()
    checked = WorkersChecked(
        workers=gather_from_ranks(report, hosts),
        bytes_per_s=bus_bandwidth(device),
        host_bytes_per_s=bus_bandwidth(torch.device("cpu"), hosts),
    )
    context.emit(checked)
    context.emit(Finished())


def keep_first_layers(config: PreTrainedConfig) -> PreTrainedConfig:
    """Cut a model's config down to its first layers, in place: two, or as many as it takes to have each kind."""
    text_config = config.get_text_config()
    depth = getattr(text_config, "num_hidden_layers", 0)
    layer_types = list(getattr(text_config, "layer_types", None) or [])
    layers_for_all_types = max((layer_types.index(layer_type) + 1 for layer_type in layer_types), default=0)
    kept = min(max(_LEAST_LAYERS, layers_for_all_types), depth)

    for key, value in list(vars(text_config).items()):
        is_per_layer = isinstance(value, list) and len(value) == depth and ("layer" in key or "types" in key)
        if is_per_layer:
            setattr(text_config, key, value[:kept])
    for key, value in (("num_hidden_layers", kept), ("num_kv_shared_layers", 0)):
        with suppress(AttributeError, NotImplementedError):  # some configs derive the count from their list of layers
            if getattr(text_config, key):
                setattr(text_config, key, value)
    return config
