"""Random weights, made a layer at a time. Each layer has its own seed, so any process can make any of them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from packing.compat.weights import count_writes, mark_initialized
from packing.core import seeded
from packing.model.structure import is_multimodal, layer_list


class RandomWeights:
    """Initializes a model in parts. Part 0 is all that lies outside the layers, and part N is layer N - 1.

    `skeleton` is a model on the meta device. It is of no other use afterwards.
    """

    def __init__(self, skeleton: PreTrainedModel, seed: int) -> None:
        self.model = skeleton
        self.seed = seed
        self.layers = list(layer_list(skeleton))
        self.tensors = _named_tensors(skeleton)

        part_by_tensor_id = {}
        for part, layer in enumerate(self.layers, start=1):
            for tensor in _named_tensors(layer).values():
                part_by_tensor_id[id(tensor)] = part
        self.parts: list[list[str]] = [[] for _ in range(len(self.layers) + 1)]  # the names of each part's tensors
        for name, tensor in self.tensors.items():
            self.parts[part_by_tensor_id.get(id(tensor), 0)].append(name)

    def possible(self) -> bool:
        """Whether this model can be initialized in parts.

        It cannot if a tensor gets its values only in a constructor, or if it has towers, which stay whole.
        """
        writes_before = {name: count_writes(tensor) for name, tensor in self.tensors.items()}
        self._initialize(self.layers)
        all_written = all(count_writes(tensor) > writes_before[name] for name, tensor in self.tensors.items())
        attributes = (value for module in self.model.modules() for value in vars(module).values())
        has_unregistered_tensor = any(isinstance(value, Tensor) for value in attributes)
        return all_written and not has_unregistered_tensor and not is_multimodal(self.model.config)

    def make(self, part: int) -> dict[str, Tensor]:
        """Draw one part's tensors, on the CPU. The process's own random state is left as it was."""
        tensors = {name: self.tensors[name] for name in self.parts[part]}
        layers = [self.layers[part - 1]] if part else []
        with torch.random.fork_rng(devices=[]), _on_the_cpu(list(tensors.values())):
            torch.default_generator.manual_seed(seeded.number(self.seed, "weights", part))
            self._initialize(layers)
            return {name: tensor.data for name, tensor in tensors.items()}

    def _initialize(self, layers: list[nn.Module]) -> None:
        """Run transformers' initialization on these layers, and on all that lies outside the layers.

        Tensors that are still on the meta device draw no random numbers.
        """
        wanted = {module for layer in layers for module in layer.modules()}
        skipped = {module for layer in self.layers for module in layer.modules()} - wanted
        for module in self.model.modules():
            mark_initialized(module, module in skipped)
        self.model.initialize_weights()


def _named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


@contextmanager
def _on_the_cpu(tensors: list[Tensor]) -> Iterator[None]:
    """Give meta tensors memory for the length of a `with` block. They are swapped in place, so ties stay tied."""
    swapped = []
    for tensor in tensors:
        other = torch.empty(tensor.shape, dtype=tensor.dtype)
        if isinstance(tensor, nn.Parameter):
            other = nn.Parameter(other)
        torch.utils.swap_tensors(tensor, other)
        swapped.append((tensor, other))
    yield
    for tensor, other in swapped:
        torch.utils.swap_tensors(tensor, other)
