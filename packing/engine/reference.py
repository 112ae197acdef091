"""The reference model of DPO and its like: the weights that train or have trained, as they were when the run began.

It is no second model. For its pass, its weights and the model's change places. So it is sharded as the model is, and
under LoRA it is only a copy of the adapter. Rows that `score` has written bring its log-probabilities, and need none.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from packing.core.columns import STORED_REFERENCE
from packing.core.tokens import IGNORE, Packs
from packing.engine.distributed.layout import local
from packing.model.batch import on_device

REFERENCE = "reference/"  # the prefix of its tensors' names in a checkpoint


def stored_reference(packs: Packs, device: torch.device) -> Tensor:
    """Return [targets]: the reference's log-probabilities that the rows have brought."""
    return on_device(device, packs.columns[STORED_REFERENCE][packs.labels != IGNORE], np.float32)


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
