"""An evaluation: the engine's forward pass over the evaluation set's steps, and the metrics of that."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from packing.engine.engine import Engine
from packing.objectives.base import Objective
from packing.stream.batching.steps import RankStep
from packing.training.worker.metrics import ratios_by_source

_LARGEST_EXPONENT = 700  # math.exp overflows a little above this


def evaluate(engine: Engine, objective: Objective, steps: Iterable[RankStep], sources: Sequence[str]) -> dict[str, Any]:
    """Return the `eval_` fields of a line of metrics.jsonl. Every rank calls it, with its part of each step."""
    losses = np.zeros(len(sources))
    targets = np.zeros(len(sources), np.int64)
    text_bytes = np.zeros(len(sources), np.int64)
    correct_tokens = 0
    weighted_sums = dict.fromkeys(("loss", *(objective.metrics or ())), 0.0)
    total_weight = 0.0
    for work in steps:
        result = engine.forward(work, objective)
        losses += result.source_losses
        targets += work.info.source_targets
        text_bytes += work.info.source_bytes or 0
        correct_tokens += result.correct_tokens or 0
        weight = objective.step_weight(work.info)
        total_weight += weight
        for name, value in {"loss": result.loss or 0.0, **result.metrics}.items():
            weighted_sums[name] = weighted_sums.get(name, 0.0) + weight * value

    metrics: dict[str, Any] = {"eval_target_tokens": int(targets.sum())}
    if not engine.packed.is_reward_model:  # which predicts no tokens
        metrics = _cross_entropy_metrics(sources, losses.tolist(), targets.tolist(), text_bytes.tolist())
    if not objective.is_cross_entropy:  # then `eval_loss` is the objective's
        means = {name: total / (total_weight or math.nan) for name, total in weighted_sums.items()}
        metrics["eval_loss"] = means.pop("loss")
        metrics |= {f"eval_{name}": mean for name, mean in objective.logged(means).items()}
    if engine.settings.token_accuracy:
        metrics["eval_token_accuracy"] = correct_tokens / (int(targets.sum()) or math.nan)
    return metrics


def _cross_entropy_metrics(
    sources: Sequence[str], losses: list[float], targets: list[int], text_bytes: list[int]
) -> dict[str, Any]:
    """Each list has a sum for each source."""
    loss = sum(losses) / (sum(targets) or math.nan)
    source_losses = ratios_by_source(sources, losses, targets)
    bits = [nats / math.log(2) for nats in losses]
    return {
        "eval_loss": loss,
        "eval_perplexity": _perplexity(loss),
        "eval_target_tokens": sum(targets),
        "eval_bits_per_byte": sum(bits) / (sum(text_bytes) or math.nan),
        "eval_source_bits_per_byte": ratios_by_source(sources, bits, text_bytes),
        "eval_source_loss": source_losses,
        "eval_source_perplexity": {name: _perplexity(source_loss) for name, source_loss in source_losses.items()},
    }


def _perplexity(loss: float) -> float:
    return math.exp(loss) if loss < _LARGEST_EXPONENT else math.inf
