"""torch's private names that the engine uses: the compiler's settings and counters, operators, and FSDP's internals."""

import functools
import itertools
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from packing.compat.lookup import PrivateName

_DYNAMO_CONFIG = PrivateName("torch._dynamo:config")
_FUNCTORCH_CONFIG = PrivateName("torch._functorch.config:patch")
_INDUCTOR_CONFIG = PrivateName("torch._inductor.config:patch")
_FX_CONFIG = PrivateName("torch.fx.experimental._config:patch")
_COMPILER_CONFIG = PrivateName("torch.compiler.config:patch")
_DYNAMO_ERROR = PrivateName("torch._dynamo.exc:TorchDynamoException")
_BACKEND_ERROR = PrivateName("torch._dynamo.exc:BackendCompilerFailed")
_INDUCTOR_ERROR = PrivateName("torch._inductor.exc:InductorError")
_COUNTERS = PrivateName("torch._dynamo.utils:counters")
_GUARD_FAILURES = PrivateName("torch._dynamo.utils:guard_failures")
_MARK_DYNAMIC = PrivateName("torch._dynamo:maybe_mark_dynamic")

_TREE_LEAVES = PrivateName("torch.utils._pytree:tree_leaves")
_TREE_MAP = PrivateName("torch.utils._pytree:tree_map")
_DISPATCH_MODE = PrivateName("torch.utils._python_dispatch:TorchDispatchMode")
_DISABLE_MODES = PrivateName("torch.utils._python_dispatch:_disable_current_modes")
_EXCLUDE_DISPATCH_KEY = PrivateName("torch._C:_SetExcludeDispatchKeyGuard")
_VIEW_TRACKING_KEY = PrivateName("torch._C:DispatchKey.ADInplaceOrView")
_VERSION_COUNTER = PrivateName("torch:Tensor._version")
_OPERATOR_NAME = PrivateName("torch:ops.aten.mm.default._opname")
_FOREACH_NORM = PrivateName("torch:_foreach_norm")
_FOREACH_MUL = PrivateName("torch:_foreach_mul_")
_SET_ALLOCATOR_SETTINGS = PrivateName("torch._C:_accelerator_setAllocatorSettings")

_LOCAL_TENSOR = PrivateName("torch.distributed.tensor:DTensor._local_tensor")
SHARD_PLACEMENT = PrivateName("torch.distributed.fsdp._fully_shard._fsdp_common:ShardPlacementResult")
_FSDP_MESH_INFO = PrivateName("torch.distributed.fsdp._fully_shard._fsdp_init:_get_mesh_info")

CHECKPOINT_LOGGER = "torch._higher_order_ops.wrap"  # it warns of every selective checkpointing policy

_cached = functools.cache(PrivateName.get)  # for those that are used in every layer of every pass


def compiler_settings(
    *, dynamo: dict[str, Any], inductor: dict[str, Any], functorch: dict[str, Any], fx: dict[str, Any], dynamic: str
) -> AbstractContextManager[Any]:
    """Change the compiler's global settings until the result is closed. `dynamic` matches inputs that may vary."""
    with ExitStack() as stack:
        stack.enter_context(_cached(_DYNAMO_CONFIG).patch(dynamo))
        stack.enter_context(_cached(_COMPILER_CONFIG)(dynamic_sources=dynamic))
        stack.enter_context(_cached(_FUNCTORCH_CONFIG)(functorch))
        stack.enter_context(_cached(_INDUCTOR_CONFIG)(inductor))
        stack.enter_context(_cached(_FX_CONFIG)(fx))
        return stack.pop_all()


def is_compiler_error(error: BaseException) -> bool:
    return isinstance(error, _DYNAMO_ERROR.get())


def is_backend_error(error: BaseException) -> bool:
    """Return whether the graph was captured whole, and the failure came in building its kernels."""
    return isinstance(error, _BACKEND_ERROR.get() | _INDUCTOR_ERROR.get())


def compiled_graphs() -> int:
    """Return how many graphs this process has compiled."""
    return _cached(_COUNTERS)["stats"]["unique_graphs"]


def take_failed_guards() -> list[str]:
    """Return the guards that have failed since the last call, with the newest graph's first.

    A recompile notes one for every graph that the function has. An old graph's has usually been failing all along,
    and the newest graph's is what has changed.
    """
    failures = _cached(_GUARD_FAILURES)
    by_graph: dict[tuple[int, ...], str] = {}
    for failure in itertools.chain.from_iterable(failures.values()):
        compile_id, _, guard = str(failure).partition(": ")  # such as "0/2", the function's third graph
        by_graph[tuple(map(int, re.findall(r"\d+", compile_id)))] = re.split(r"\s+#|\n", guard)[0]
    failures.clear()
    return list(dict.fromkeys(by_graph[graph] for graph in sorted(by_graph, reverse=True)))


def mark_dynamic(tensor: Any, dim: int) -> None:
    """Ask the compiler for a graph that serves any size of this dimension."""
    if dim not in getattr(tensor, "_dynamo_weak_dynamic_indices", ()):  # most are marked since the first layer
        _cached(_MARK_DYNAMIC)(tensor, dim)


def leaves_of(nested: Any) -> list[Any]:
    """Flatten nested tuples, lists and dicts."""
    return _cached(_TREE_LEAVES)(nested)


def intercepting_operators(handler: Callable[[Any, Any, dict[str, Any]], Any]) -> AbstractContextManager[Any]:
    """Return a context in which each operator runs as `handler(operator, args, kwargs)`."""
    return _interceptor_class()(handler)


@functools.cache
def _interceptor_class() -> Any:
    base: Any = _DISPATCH_MODE.get()

    class Interceptor(base):
        def __init__(self, handler: Callable[..., Any]) -> None:
            super().__init__()
            self.handler = handler

        def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self.handler(operator, args, kwargs or {})

    return Interceptor


def with_real_tensors() -> AbstractContextManager[Any]:
    """Return a context that suspends any interception of operators, such as the planner's fake tensors."""
    return _DISABLE_MODES.get()()


def operator_name(operator: Any) -> str:
    """Return a name such as "mm", or "" for what is no operator."""
    return getattr(operator, "_opname", "")


def alias_tracking_changes(outputs: Any) -> Any:
    """Detach an intercepted operator's outputs, so that `change_counts` sees a later change of the originals."""
    with _cached(_EXCLUDE_DISPATCH_KEY)(_cached(_VIEW_TRACKING_KEY), False):
        return _cached(_TREE_MAP)(lambda tensor: tensor.detach(), outputs)


def change_counts(tensors: Any) -> list[int]:
    """Return how often each of some nested tensors has been changed in place."""
    return [tensor._version for tensor in leaves_of(tensors)]


def norms_of(tensors: list[Any]) -> list[Any]:
    """Return each tensor's norm, in a few kernels for all."""
    return _FOREACH_NORM.get()(tensors)


def scale_in_place(tensors: list[Any], factor: float) -> None:
    _FOREACH_MUL.get()(tensors, factor)


def set_allocator_settings(settings: str) -> None:
    """Apply settings in the form of PYTORCH_ALLOC_CONF, which torch itself reads only once."""
    _SET_ALLOCATOR_SETTINGS.get()(settings)


def local_shard(distributed_tensor: Any) -> Any:
    """Return a DTensor's shard itself. Its `to_local` would add a node to the autograd graph."""
    return distributed_tensor._local_tensor


def placer_on_mesh(mesh: Any) -> Callable[[Any], Any]:
    """Return a function from a `Shard` to the result of a `shard_placement_fn` that shards over `mesh` alone."""
    result_type = SHARD_PLACEMENT.get()
    mesh_info = _FSDP_MESH_INFO.get()(mesh)
    return lambda shard: result_type(shard, mesh_info)


def reset_fsdp(root: Any) -> None:
    """Make FSDP forget a pass that raised. Weights that are gathered must have no gradient."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    # torch 2.11 lacks that method. There, run the callback that ends a backward. With no gradients, it sends nothing.
    state = root._get_fsdp_state()
    if not state._is_root:  # no pass has begun
        return
    state._root_post_backward_final_callback()
    state._state_ctx.iter_forward_root = None
