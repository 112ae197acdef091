"""The reference model of DPO and its like: the weights that train or have trained, as they were when the run began.

It is no second model. For its pass, its weights and the model's change places. So it is sharded as the model is, and
under LoRA it is only a copy of the adapter.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from packing.engine.distributed.layout import local

REFERENCE = "reference/"  # the prefix of its tensors' names in a checkpoint


class Reference:
    """Under FSDP, no weight may be gathered when it is made, or when the weights change places."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.weights: dict[str, nn.Parameter] = {}
        self.copies: dict[str, Tensor] = {}
        self.reset()

    def reset(self, also_frozen: Collection[str] = ()) -> None:
        """Copy the weights that train as they are now, and the frozen ones of these names."""
        self.weights = {
            name: weight
            for name, weight in self._model.named_parameters()
            if weight.requires_grad or name in also_frozen
        }
        self.copies = {}  # frees the earlier copies first
        self.copies = {name: weight.detach().clone() for name, weight in self.weights.items()}

    def tensors(self) -> dict[str, Tensor]:
        """Return the copies, by their names in a checkpoint."""
        return {REFERENCE + name: copy for name, copy in self.copies.items()}

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Give the model the reference's weights for the length of a `with` block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, parameter in self.weights.items():
            weight = local(parameter)
            copy = local(self.copies[name])
            held = weight.clone()
            weight.copy_(copy)
            copy.copy_(held)
