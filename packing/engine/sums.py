"""The numbers that a step adds up on the device, and gathers from all ranks at its end."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import torch
import torch.distributed as dist
from torch import Tensor

from packing.model.agreement import gather_from_ranks, is_in_group
from packing.objectives.base import StepTotals


@dataclass(frozen=True)
class Totals:
    """`DeviceSums` over all ranks, on the host."""

    values: dict[str, list[float]]
    metrics: dict[str, float]  # the objective's own

    def scalar(self, name: str) -> float:
        (value,) = self.values[name]
        return value

    def replaced_by(self, known: StepTotals) -> "Totals":
        """Put what an objective knows of the whole step in the place of the sums."""
        values = self.values if known.loss is None else self.values | {"loss": [known.loss]}
        return Totals(values, self.metrics | known.metrics)


class DeviceSums:
    """Named float64 sums that stay on the device, so that the host never waits for it between micro-batches."""

    def __init__(self, device: torch.device, **sizes: int) -> None:
        self._device = device
        self._sums = {name: torch.zeros(size, dtype=torch.float64, device=device) for name, size in sizes.items()}
        self._metrics: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        return self._sums[name]

    def put(self, name: str, values: Tensor | Sequence[float]) -> None:
        self._sums[name] = torch.as_tensor(values, dtype=torch.float64).to(self._device, non_blocking=True)

    def add_metrics(self, metrics: dict[str, Tensor], factor: float) -> None:
        for name, value in metrics.items():
            self._metrics[name] = self._metrics.get(name, 0) + factor * value.detach().to(self._device, torch.float64)

    def reduce(self, metric_names: Sequence[str] | None) -> Totals:
        """Sum over all ranks, in one collective. This is the step's one wait for the device.

        `metric_names` is None if they are not known beforehand. The ranks then first tell each other.
        """
        if metric_names is None:
            metric_names = self._metric_names_on_any_rank()
        zero = torch.zeros((), dtype=torch.float64, device=self._device)
        metrics = [self._metrics.get(name, zero).reshape(1) for name in metric_names]
        joined = torch.cat([*self._sums.values(), *metrics])
        if is_in_group():
            dist.all_reduce(joined)
        numbers = iter(joined.tolist())
        values = {name: list(islice(numbers, len(tensor))) for name, tensor in self._sums.items()}
        return Totals(values, dict(zip(metric_names, numbers, strict=True)))

    def _metric_names_on_any_rank(self) -> list[str]:
        return sorted(set().union(*gather_from_ranks(list(self._metrics))))
