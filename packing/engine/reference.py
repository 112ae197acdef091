"""The reference model of DPO and its like: the weights that train, as they were when the run began.

It is no second model. For its pass, its weights and the model's change places. So it is sharded as the model is, and
under LoRA it is only a copy of the adapter.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from packing.engine.distributed.layout import local

REFERENCE = "reference/"  # the prefix of its tensors' names in a checkpoint


class Reference:
    """Under FSDP, no weight may be gathered when it is made, or when the weights change places."""

    def __init__(self, model: nn.Module) -> None:
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.copies = {name: weight.detach().clone() for name, weight in self.weights.items()}

    @torch.no_grad()
    def reset(self) -> None:
        """Copy the model's weights as they are now."""
        for name, weight in self.weights.items():
            local(self.copies[name]).copy_(local(weight))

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
