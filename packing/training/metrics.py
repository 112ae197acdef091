"""The lines of metrics.jsonl."""

import math
import resource
import sys
from typing import Any

import torch
import torch.distributed as dist

from packing.core.errors import PackingError
from packing.engine.engine import Evaluation, StepResult
from packing.planner.gpus import listed_gpu
from packing.stream.batching.steps import RankStep
from packing.stream.cursor import Cursor
from packing.stream.spec import StreamSpec
from packing.training.job import Job

_LATER = ("aux_loss", "compiled_graphs", "first", "mixture", "origins", "perplexity", "skipped", "skipped_steps")


def step_metrics(
    job: Job, before: Cursor, work: RankStep, result: StepResult, device: torch.device, waited: float, took: float
) -> dict[str, Any]:
    info = work.info
    flops = job.cost.of_step(info.tokens, info.squared_lengths, frozen=bool(job.config.model.lora))
    flops = (flops + work.tower_flops) * result.computed_tokens / info.tokens
    peak = job.config.train.peak_flops or peak_flops(device)
    metrics = {
        "step": info.number,
        "epoch": info.epoch,
        "loss": result.loss,
        "source_loss": _by_source(job.spec, result.source_losses, list(info.source_targets)),
        **({} if result.router_loss is None else {"aux_loss": result.router_loss}),
        **({} if result.z_loss is None else {"z_loss": result.z_loss}),
        "grad_norm": result.grad_norm,
        "lr": job.schedule.rate(before),
        "packs": info.packs,
        "documents": info.documents,
        "tokens": info.tokens,
        **({"images": info.images} if job.spec.processor else {}),
        "computed_tokens": result.computed_tokens,
        "target_tokens": info.target_tokens,
        "consumed_tokens": info.cursor.tokens,
        "source_tokens": info.cursor.source_tokens,
        "fill": info.tokens / (info.packs * job.config.data.seq_len),
        "tokens_per_s": info.tokens / took,
        "step_s": took,
        "data_wait_s": waited,
        "imbalance": work.imbalance,
        "mfu": flops / took / peak / dist.get_world_size() if peak else None,
        "peak_memory_bytes": peak_memory(device),
        "batch_digest": info.digest,
        "cursor": [*before.address.key, before.pack, before.singles],
        **before.address.mixture_json(),
    }
    if taken := [name for name in result.metrics if name in metrics or name in _LATER or name.startswith("eval_")]:
        raise PackingError(f"train.objective gives a metric '{taken[0]}', which is the name of one of the run's own.")
    return metrics | result.metrics


def evaluation_metrics(spec: StreamSpec, evaluation: Evaluation) -> dict[str, Any]:
    def perplexity(loss: float) -> float:
        return math.exp(loss) if loss < 700 else math.inf

    losses, targets = evaluation.source_losses, evaluation.source_targets
    loss, by_source = sum(losses) / sum(targets) if any(targets) else math.nan, _by_source(spec, losses, targets)
    bits, size = [each / math.log(2) for each in losses], sum(evaluation.source_bytes)
    return {
        "eval_loss": loss,
        "eval_perplexity": perplexity(loss),
        "eval_target_tokens": sum(targets),
        "eval_bits_per_byte": sum(bits) / size if size else math.nan,
        "eval_source_bits_per_byte": _by_source(spec, bits, evaluation.source_bytes),
        "eval_source_loss": by_source,
        "eval_source_perplexity": {name: perplexity(each) for name, each in by_source.items()},
        **{f"eval_{name}": each for name, each in evaluation.metrics.items()},
    }


def _by_source(spec: StreamSpec, losses: list[float], targets: list[int]) -> dict[str, float]:
    return {name: loss / count for name, loss, count in zip(spec.names, losses, targets, strict=True) if count}


def peak_flops(device: torch.device) -> float | None:
    gpu = listed_gpu(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return gpu.peak if gpu else None


def peak_memory(device: torch.device) -> int:
    """In bytes, since the process began."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
