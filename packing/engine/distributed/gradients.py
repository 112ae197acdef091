"""The gradient's norm, and clipping. torch's own clipping refuses weights that lie on different meshes."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from packing.compat import torch as torch_compat
from packing.engine.distributed.layout import ParallelLayout, local
from packing.model.weights.experts.forward import experts_of


class Gradients:
    def __init__(self, model: nn.Module, layout: ParallelLayout) -> None:
        """Make it while FSDP's weights are sharded."""
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        self._replicas = layout.replicas
        self._groups = [(1.0, trained)]  # weights, with the factor that their gradients still need
        if layout.experts:
            # An expert's gradient is summed over the ranks that sent it tokens, where FSDP would have averaged it.
            of_experts = {id(weight) for experts in experts_of(model) for weight in experts.parameters()}
            self._groups = [
                (1.0, [weight for weight in trained if id(weight) not in of_experts]),
                (1 / layout.experts["expert"].size(), [weight for weight in trained if id(weight) in of_experts]),
            ]

    def squared_norm(self) -> Tensor:
        """Return this rank's term. Summed over all ranks, it is the square of the whole gradient's norm."""
        norms = [
            factor * torch.stack(torch_compat.norms_of(gradients)).norm().double()
            for factor, gradients in self._local_gradients()
        ]
        return torch.stack(norms).square().sum() / self._replicas

    def clip(self, norm: float, max_norm: float | None) -> None:
        """Scale the gradient down to `max_norm`. `norm` is on the host, so a small gradient costs no kernel."""
        clipping = 1.0
        if max_norm is not None:
            # In float32, as torch.nn.utils.clip_grad_norm_ computes it.
            clipping = min(1.0, float(np.float32(max_norm) / (np.float32(norm) + np.float32(1e-6))))
        for factor, gradients in self._local_gradients():
            if clipping * factor != 1:
                torch_compat.scale_in_place(gradients, clipping * factor)

    def _local_gradients(self) -> Iterator[tuple[float, list[Tensor]]]:
        for factor, weights in self._groups:
            if gradients := [local(weight.grad) for weight in weights if weight.grad is not None]:
                yield factor, gradients
