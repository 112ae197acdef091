"""The reference model of DPO and its like: the weights that train, as they were when the run began.

It is no second model. For its pass, its weights and the model's change places, so it is sharded as the model is, and
under LoRA it is only a copy of the adapter.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from packing.engine.parallel import local

REFERENCE = "reference/"  # before its tensors' names in a checkpoint


class Reference:
    def __init__(self, model: nn.Module) -> None:
        """Under FSDP, no weight may be gathered now, or when the weights change places."""
        self.weights = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self.copies = {name: each.detach().clone() for name, each in self.weights.items()}

    @torch.no_grad()
    def reset(self) -> None:
        """To the model's weights as they are now."""
        for name, each in self.weights.items():
            local(self.copies[name]).copy_(local(each))

    def tensors(self) -> dict[str, Tensor]:
        return {REFERENCE + name: each for name, each in self.copies.items()}

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, each in self.weights.items():
            weight, copy = local(each), local(self.copies[name])
            held = weight.clone()
            weight.copy_(copy)
            copy.copy_(held)
