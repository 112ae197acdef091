"""A training step's line of metrics.jsonl. docs/outputs.md describes its fields."""

import math
import resource
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from packing.checkpoint.record import place_for_metrics
from packing.core.errors import PackingError
from packing.engine.results import StepResult
from packing.planner.gpus import listed_gpu
from packing.stream.batching.steps import RankStep
from packing.stream.cursor import Cursor
from packing.training.job.job import Job

# The run's own fields that only some lines have, or that are added later.
_OTHER_FIELDS = ("aux_loss", "compiled_graphs", "first", "mixture", "origins", "perplexity", "skipped", "skipped_steps")


def step_metrics(
    job: Job,
    before: Cursor,
    work: RankStep,
    result: StepResult,
    device: torch.device,
    *,
    data_wait_s: float,
    step_s: float,
) -> dict[str, Any]:
    """`before` is the cursor before the step. `step_s` includes `data_wait_s`."""
    step = work.info
    free_tokens = step.cursor.free_tokens - before.free_tokens
    metrics: dict[str, Any] = {
        "step": step.number,
        "epoch": step.epoch,
        "loss": result.loss,
        "source_loss": ratios_by_source(job.spec.names, result.source_losses, result.source_targets),
    }
    if job.model.source.score_head:  # it predicts no tokens
        metrics["source_loss"] = {}
    if result.router_loss is not None:
        metrics["aux_loss"] = result.router_loss
    if result.z_loss is not None:
        metrics["z_loss"] = result.z_loss
    metrics |= {
        "grad_norm": result.grad_norm,
        "lr": job.schedule.rate(before),
        "packs": step.packs,
        "documents": step.documents,
        "tokens": step.tokens,
    }
    if job.spec.processor:
        metrics["images"] = step.images
    metrics |= {
        "computed_tokens": result.computed_tokens,
        "target_tokens": step.target_tokens,
        "consumed_tokens": step.cursor.tokens,
        "source_tokens": step.cursor.source_tokens,
        "fill": (step.tokens - free_tokens) / (step.packs * job.config.data.seq_len),
        "tokens_per_s": step.tokens / step_s,
        "step_s": step_s,
        "data_wait_s": data_wait_s,
        "imbalance": work.imbalance,
        "mfu": _mfu(job, work, result, device, step_s),
        "peak_memory_bytes": peak_memory(device),
        "batch_digest": step.digest,
        **place_for_metrics(before),
    }
    for name in result.metrics:
        if name in metrics or name in _OTHER_FIELDS or name.startswith("eval_"):
            raise PackingError(f"train.objective gives a metric '{name}', which is the name of one of the run's own.")
    metrics |= result.metrics
    if result.correct_tokens is not None:
        metrics["token_accuracy"] = result.correct_tokens / (sum(result.source_targets) or math.nan)
    return metrics


def ratios_by_source(sources: Sequence[str], sums: Sequence[float], counts: Sequence[int]) -> dict[str, float]:
    """Divide each source's sum by its count. A source whose count is 0 is left out."""
    return {name: total / count for name, total, count in zip(sources, sums, counts, strict=True) if count}


def peak_flops(device: torch.device) -> float | None:
    """Return the device's peak in dense bfloat16, if it is a GPU that the planner knows."""
    gpu = listed_gpu(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return gpu.peak if gpu else None


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that this process has held on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _mfu(job: Job, work: RankStep, result: StepResult, device: torch.device, step_s: float) -> float | None:
    peak = job.config.train.peak_flops or peak_flops(device)
    if not peak:
        return None
    step = work.info
    flops = job.cost.step_flops(step.tokens, step.squared_lengths, frozen=bool(job.config.model.lora))
    computed_flops = (flops + work.tower_flops) * result.computed_tokens / step.tokens
    return computed_flops / step_s / peak / dist.get_world_size()
