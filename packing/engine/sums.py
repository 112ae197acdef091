"""What a step or an evaluation adds up on the device, and brings together from all ranks at its end."""

from itertools import islice

import torch
import torch.distributed as dist
from torch import Tensor

from packing.objectives.base import Objective


class Sums:
    def __init__(self, device: torch.device, objective: Objective, **sizes: int) -> None:
        self.device, self.objective = device, objective
        self.parts = {name: torch.zeros(size, dtype=torch.float64, device=device) for name, size in sizes.items()}
        self.metrics: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        return self.parts[name]

    def put(self, name: str, values: Tensor | list) -> None:
        self.parts[name] = torch.as_tensor(values, dtype=torch.float64).to(self.device, non_blocking=True)

    def add_metrics(self, metrics: dict[str, Tensor], factor: float) -> None:
        for name, value in metrics.items():
            self.metrics[name] = self.metrics.get(name, 0) + factor * value.detach().to(self.device, torch.float64)

    def of_all_ranks(self) -> tuple[dict[str, list[float]], dict[str, float]]:
        """The parts, and the objective's metrics. In one collective, and with the step's one wait for the device."""
        names = self.objective.metrics if self.objective.names_metrics else self._names_on_any_rank()
        zero = torch.zeros((), dtype=torch.float64, device=self.device)
        joined = torch.cat([*self.parts.values(), *(self.metrics.get(name, zero).reshape(1) for name in names)])
        dist.all_reduce(joined)
        values = iter(joined.tolist())
        parts = {name: list(islice(values, len(each))) for name, each in self.parts.items()}
        return parts, dict(zip(names, values, strict=True))

    def _names_on_any_rank(self) -> tuple[str, ...]:
        names = [list(self.metrics)] * dist.get_world_size()
        dist.all_gather_object(names, names[0])
        return tuple(sorted(set().union(*names)))
