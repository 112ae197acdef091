"""Random weights, made a layer at a time. Each layer has its own seed, so any process can make any of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from packing.core import seeded
from packing.model.structure import is_multimodal, layer_list


class RandomWeights:
    def __init__(self, skeleton: Any, seed: int) -> None:
        """`skeleton` is on the meta device, and is used up."""
        self.model, self.seed, self.layers = skeleton, seed, list(layer_list(skeleton))
        self.tensors = _tensors(skeleton)
        owners = {id(each): index for index, layer in enumerate(self.layers, 1) for each in _tensors(layer).values()}
        self.parts: list[list[str]] = [[] for _ in range(len(self.layers) + 1)]  # the first is all but the layers
        for name, each in self.tensors.items():
            self.parts[owners.get(id(each), 0)].append(name)

    def possible(self) -> bool:
        """It is not where a weight gets its values only in a constructor, nor with towers, which stay whole."""
        versions = [each._version for each in self.tensors.values()]
        self._initialise(self.layers)
        written = (each._version > before for each, before in zip(self.tensors.values(), versions, strict=True))
        loose = any(isinstance(each, Tensor) for module in self.model.modules() for each in vars(module).values())
        return all(written) and not loose and not is_multimodal(self.model.config)

    def make(self, part: int) -> dict[str, Tensor]:
        with torch.random.fork_rng([]), _on_the_cpu([self.tensors[name] for name in self.parts[part]]):
            torch.default_generator.manual_seed(seeded.number(self.seed, "weights", part))
            self._initialise(self.layers[max(part - 1, 0) : part])
            return {name: self.tensors[name].data for name in self.parts[part]}

    def _initialise(self, layers: list[nn.Module]) -> None:
        """transformers skips what it has marked. Tensors on the meta device draw no numbers."""
        others = {each for layer in self.layers if layer not in layers for each in layer.modules()}
        others -= {each for layer in layers for each in layer.modules()}
        for module in self.model.modules():
            module._is_hf_initialized = module in others
        self.model.initialize_weights()


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


@contextmanager
def _on_the_cpu(tensors: list[Tensor]) -> Iterator[None]:
    """Swapped in place, so that tied weights stay tied."""
    others = [torch.empty(each.shape, dtype=each.dtype) for each in tensors]
    pairs = [(a, nn.Parameter(b) if isinstance(a, nn.Parameter) else b) for a, b in zip(tensors, others, strict=True)]
    for pair in pairs:
        torch.utils.swap_tensors(*pair)
    yield
    for pair in pairs:
        torch.utils.swap_tensors(*pair)
