"""The private names of torch and transformers that the planner needs to run a step on fake tensors."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from packing.compat.lookup import PrivateName, require_all
from packing.compat.torch import with_real_tensors

_FAKE_TENSOR_MODE = PrivateName("torch._subclasses.fake_tensor:FakeTensorMode")
_FAKE_STORE = PrivateName("torch.testing._internal.distributed.fake_pg:FakeStore")
_DISPATCH_MODE = PrivateName("torch.utils._python_dispatch:TorchDispatchMode")
_MODE_STACK = PrivateName("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
_OPERATOR_TYPE = PrivateName("torch._ops:OpOverload")
_OPERATOR_NAME = PrivateName("torch:ops.aten.mm.default._opname")
_GROUP_BY_NAME = PrivateName("torch.distributed.distributed_c10d:_resolve_process_group")

_MESH_SLICE = PrivateName("torch.distributed.device_mesh:DeviceMesh.__getitem__")
_MESH_CONCATENATE = PrivateName("torch.distributed.device_mesh:DeviceMesh._concatenate")
_PROPAGATE_SHAPES = PrivateName(
    "torch.distributed.tensor._sharding_prop:ShardingPropagator._propagate_tensor_meta_non_cached"
)
FAKE_TOLIST = PrivateName("torch._subclasses.fake_tensor:FakeTensor.tolist")

_FIND_PACKED_SEQUENCES = PrivateName("transformers.masking_utils:find_packed_sequence_indices")
_IS_TRACING = PrivateName("transformers.modeling_utils:is_tracing")

# Called after each operator, with the operator, its arguments, its keyword arguments and its output.
Observer = Callable[[Any, Any, dict[str, Any], Any], None]


def require_names() -> None:
    """Raise `MissingPrivateName` now, and not in the middle of a trace, if any name of this module is missing."""
    require_all(globals().values())


def fake_tensor_mode() -> AbstractContextManager[Any]:
    """Return a reusable context in which new tensors have shapes but no memory."""
    return _FAKE_TENSOR_MODE.get()(allow_non_fake_inputs=True)


def init_fake_process_group(ranks: int) -> None:
    """Make this process the first rank of a group whose collectives do nothing."""
    dist.init_process_group("fake", store=_FAKE_STORE.get()(), rank=0, world_size=ranks)


def process_group_named(name: str) -> dist.ProcessGroup:
    return _GROUP_BY_NAME.get()(name)


def is_operator(target: object) -> bool:
    """Return whether a graph node's target is one of torch's operators, as opposed to a Python function."""
    return isinstance(target, _OPERATOR_TYPE.get())


def observing_operators(observer: Observer) -> AbstractContextManager[Any]:
    """Return a context that shows `observer` every operator on a rank's own tensors, and leaves the compiler on."""
    return _observing_mode_class()(observer)


def active_observers() -> list[Observer]:
    """Return the observers of the `observing_operators` contexts that are open, the outermost first."""
    return [mode.observer for mode in _MODE_STACK.get()() if isinstance(mode, _observing_mode_class())]


@cache
def _observing_mode_class() -> Any:
    base: Any = _DISPATCH_MODE.get()

    class ObservingMode(base):
        def __init__(self, observer: Observer) -> None:
            super().__init__()
            self.observer = observer

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if DTensor in types:
                return NotImplemented  # it unwraps itself, and this is called again with the rank's shard
            output = operator(*args, **kwargs or {})
            self.observer(operator, args, kwargs or {}, output)
            return output

    return ObservingMode


@contextmanager
def hiding_mesh_bookkeeping() -> Iterator[None]:
    """Run the bookkeeping of meshes and DTensors on real tensors, where no observer sees it.

    A mesh reads its own tensor of ranks, and DTensor tries operators at their unsharded size. Neither runs on a GPU.
    """
    with ExitStack() as stack:
        for name in (_MESH_SLICE, _MESH_CONCATENATE, _PROPAGATE_SHAPES):
            stack.enter_context(name.replaced_by(_on_real_tensors(name.get())))
        yield


def _on_real_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with with_real_tensors():
            return function(*args)

    return call


@contextmanager
def without_input_checks() -> Iterator[None]:
    """Skip transformers' checks for packed positions and for padding, which read the inputs' values."""
    with _FIND_PACKED_SEQUENCES.replaced_by(lambda _: None), _IS_TRACING.replaced_by(lambda *_: True):
        yield
