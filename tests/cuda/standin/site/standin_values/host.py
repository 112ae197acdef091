"""Reading and writing the stand-in's device memory from the CPU."""

import threading
from contextlib import contextmanager

import torch

CPU = torch.device("cpu")
_thread = threading.local()


def map_leaves(function, tree):
    """Apply `function` to the leaves of nested lists, tuples and dicts. torch's `tree_map` would double the time."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, branch) for key, branch in tree.items()}
    if isinstance(tree, list):
        return [map_leaves(function, branch) for branch in tree]
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, branch) for branch in tree)
    return function(tree)


def leaves(tree):
    if isinstance(tree, list | tuple):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def on_host(value):
    """What stands for an operator's argument on the CPU. For a CUDA tensor, it is a view of the same memory."""
    if isinstance(value, torch.Tensor) and value.is_cuda:
        if not value.numel():
            return torch.empty(value.shape, dtype=value.dtype, device=CPU)
        last_element = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
        size = (last_element + 1) * value.element_size()
        storage = torch._C._construct_storage_from_data_pointer(value.data_ptr(), CPU, size)
        return torch.empty(0, dtype=value.dtype, device=CPU).set_(storage, 0, value.shape, value.stride())
    if isinstance(value, torch.device) and value.type == "cuda":
        return CPU
    if isinstance(value, torch.Generator):
        return None
    return value


def write_values(results, values):
    """Copy each tensor of `values` into the tensor of `results` at the same place. Results past the last value, such
    as the random state that an attention kernel returns, are left as they are."""
    with torch._C._DisableTorchDispatch():
        for result, value in zip(leaves(results), leaves(values), strict=False):
            if isinstance(result, torch.Tensor) and isinstance(value, torch.Tensor) and result.numel():
                target = on_host(result)
                source = on_host(value).reshape(result.shape)
                if 0 in target.stride():  # an expanded tensor holds each value once
                    once = tuple(slice(1 if stride == 0 else None) for stride in target.stride())
                    target = target[once]
                    source = source[once]
                target.copy_(source)


@contextmanager
def without_values():
    """Meanwhile, this thread's operators run only their CUDA host code. The caller has the values already."""
    before = wants_values()
    _thread.wants_values = False
    try:
        yield
    finally:
        _thread.wants_values = before


def wants_values():
    return getattr(_thread, "wants_values", True)
