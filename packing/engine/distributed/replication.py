"""How the ranks keep one model between them: alone, as DDP's replicas, or as FSDP's shards."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.nn.parallel import DistributedDataParallel

from packing.engine.distributed.layout import ParallelLayout
from packing.engine.settings import EngineSettings
from packing.model.packed import PackedModel
from packing.model.structure import layer_list, layers_of, reshard_all

# From the model, and whether some weights may get no gradient, to a wrapper that has DDP's `no_sync`.
Replicate = Callable[[PackedModel, bool], Any]


class Alone:
    """One rank has the whole model. The other two classes override what differs."""

    keeps_gradient_buffers = False  # whether gradients are zeroed between steps, and not freed

    def __init__(self, module: Any) -> None:
        self.module = module  # to call for a pass that will have a backward

    def syncing_gradients(self, is_last: bool) -> AbstractContextManager[Any]:
        """Return the context for one micro-batch's forward and backward. `is_last`: of its step."""
        return nullcontext()

    def keeping_gathered(self) -> AbstractContextManager[Any]:
        """Return a context in which weights that a pass has gathered stay so, until `reshard`."""
        return nullcontext()

    def reshard(self) -> None:
        """Free any weights that are gathered."""


class Replicated(Alone):
    """DDP. The gradients are all-reduced in the last micro-batch only."""

    def __init__(self, module: Any, unused_parameters: bool) -> None:
        super().__init__(module)
        # The gradients are views of DDP's buckets. Freed, they would be allocated again beside those. But a weight
        # that a step did not use must have no gradient, or the optimizer would still decay it.
        self.keeps_gradient_buffers = not unused_parameters

    def syncing_gradients(self, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if is_last else self.module.no_sync()


class Sharded(Alone):
    """FSDP. The gradients are reduce-scattered in every micro-batch, so that a rank only ever holds its shard."""

    def __init__(self, packed: PackedModel, gathered_layers: int) -> None:
        """The last `gathered_layers` layers are gathered once for a step, and not for every pass."""
        super().__init__(packed)
        register_fsdp_forward_method(packed, "call_as_a_pass")
        all_layers = layer_list(packed.model)
        last_layers = all_layers[len(all_layers) - gathered_layers :]
        self._gathered = [layer for layer in last_layers if isinstance(layer, FSDPModule)]
        for layer in self._gathered:
            layer.set_reshard_after_forward(False)

        # FSDP prefetches by itself in backward. In forward it would rely on the host running ahead of the GPU.
        layers: list[Any] = layers_of(packed.model)
        for module, following in zip([self.module, *layers], layers, strict=False):
            module.set_modules_to_forward_prefetch([following])

    def syncing_gradients(self, is_last: bool) -> AbstractContextManager[Any]:
        self.module.set_requires_all_reduce(is_last)  # between the replicas, if there are several
        # The root has the embedding and the output layer, which are needed first and last in any case.
        for module in [self.module, *self._gathered]:
            module.set_reshard_after_backward(is_last, recurse=False)
        return nullcontext()

    @contextmanager
    def keeping_gathered(self) -> Iterator[None]:
        layers: list[Any] = [layer for layer in layers_of(self.module.model) if layer not in self._gathered]
        for layer in layers:
            layer.set_reshard_after_forward(False)
        try:
            yield
        finally:
            for layer in layers:
                layer.set_reshard_after_forward(True)

    def reshard(self) -> None:
        reshard_all(self.module)


def replicate_with_ddp(packed: PackedModel, unused_parameters: bool) -> DistributedDataParallel:
    if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters:
        buffers: dict[str, Any] = {"forward_sync_buffers": False}
    else:
        buffers = {"broadcast_buffers": False}  # its name in torch 2.11
    return DistributedDataParallel(
        packed, gradient_as_bucket_view=True, find_unused_parameters=unused_parameters, **buffers
    )


def spread_over_ranks(
    packed: PackedModel,
    settings: EngineSettings,
    layout: ParallelLayout,
    unused_parameters: bool,
    replicate: Replicate,
) -> Alone:
    """Under FSDP, `packed` is sharded already."""
    if settings.sharded:
        return Sharded(packed, settings.gathered_layers)
    if layout.ranks > 1 and settings.trains:
        return Replicated(replicate(packed, unused_parameters), unused_parameters)
    return Alone(packed)
