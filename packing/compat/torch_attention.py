"""The private names of torch and flash-attn that attention and the isolation check use.

A function here raises `MissingPrivateName` if the installed library lacks its name. A back end that needs the function
then fails its check before step 1, and `model.attention=auto` takes the next.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from packing.compat.lookup import MissingPrivateName, PrivateName

DISPATCH_KEY = PrivateName("torch._C:DispatchKey")
DISPATCH_KEY_SET = PrivateName("torch._C:DispatchKeySet")
FORCE_DISPATCH_KEYS = PrivateName("torch._C:_ForceDispatchKeyGuard")
DISABLE_CURRENT_MODES = PrivateName("torch.utils._python_dispatch:_disable_current_modes")
FAKE_TENSOR_MODE = PrivateName("torch._subclasses.fake_tensor:FakeTensorMode")
VIEW_BASE = PrivateName("torch:Tensor._base")
HAS_AVX512_BFLOAT16 = PrivateName("torch.cpu:_is_avx512_bf16_supported")

ATEN_FLASH_FORWARD = PrivateName("torch:ops.aten._flash_attention_forward")
ATEN_FLASH_BACKWARD = PrivateName("torch:ops.aten._flash_attention_backward")
CPU_FLASH_FORWARD = PrivateName("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu")
CPU_FLASH_BACKWARD = PrivateName("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward")

PATCH_DYNAMO_CONFIG = PrivateName("torch._dynamo.config:patch")
SPECIALIZE_FLOAT = PrivateName("torch._dynamo.config:specialize_float")
RECOMPILE_LIMIT = PrivateName("torch._dynamo.config:recompile_limit")
PATCH_SHAPE_CONFIG = PrivateName("torch.fx.experimental._config:patch")
USE_DUCK_SHAPE = PrivateName("torch.fx.experimental._config:use_duck_shape")
MAYBE_MARK_DYNAMIC = PrivateName("torch._dynamo:maybe_mark_dynamic")

ALL_TO_ALL = PrivateName("torch.distributed._functional_collectives:all_to_all_single_autograd")
WAIT_TENSOR = PrivateName("torch.distributed._functional_collectives:wait_tensor")

_States = tuple[Tensor, Tensor, Tensor]  # the query, key and value, or their gradients


@contextmanager
def plain_dispatcher() -> Iterator[None]:
    """Put torch's dispatcher in the state that it has outside any operator, with autocast off.

    Inside a custom operator, autograd is switched off. Under a dispatch mode, as in a compiled graph's first call and
    in selective recomputation, so are `vmap` and `torch.compile`, and FlexAttention needs both.
    """
    keys = DISPATCH_KEY.get()
    key_set = DISPATCH_KEY_SET.get()
    included = key_set(keys.BackendSelect) | key_set(keys.ADInplaceOrView)
    excluded = key_set(keys.AutocastCPU) | key_set(keys.AutocastCUDA)
    with DISABLE_CURRENT_MODES.get()(), FORCE_DISPATCH_KEYS.get()(included, excluded):
        yield


def fake_tensors() -> AbstractContextManager[Any]:
    """Return a context in which new tensors have a shape and a device, but no memory."""
    return FAKE_TENSOR_MODE.get()()


def view_base(tensor: Tensor) -> Tensor:
    """Return the tensor that `tensor` is a view of, or `tensor` itself if it is no view."""
    VIEW_BASE.get()
    return tensor if tensor._base is None else tensor._base


def cpu_has_bfloat16() -> bool:
    """Whether this processor has bfloat16 instructions. False if torch does not say."""
    if hasattr(torch.cpu, "get_capabilities"):
        features = torch.cpu.get_capabilities()
        return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"))
    try:  # torch 2.11
        return HAS_AVX512_BFLOAT16.get()()
    except MissingPrivateName:
        return False


@functools.cache  # every layer needs it, and looking it up takes longer than launching the kernel
def _overload(operator: PrivateName) -> Callable[..., Any]:
    return operator.get().default


@dataclass(frozen=True)
class AtenFlash:
    """The flash kernel beneath `varlen_attn`, with the arguments that forward and backward share. It has no dropout.

    On torch 2.11, `varlen_attn` itself would need the keys and values repeated for each query head.
    """

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    causal: bool
    scale: float | None
    window_size_left: int  # -1: no limit
    window_size_right: int

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output, and the log-sum-exp of each query's scores, [heads, tokens]."""
        return_debug_mask = False
        results = _overload(ATEN_FLASH_FORWARD)(
            query, key, value, *self._positional(), return_debug_mask, **self._named()
        )
        return results[0], results[1]

    def backward(
        self, grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of the query, key and value."""
        # Only dropout reads these two, but the operator wants tensors.
        rng_state = lse.new_empty(2, dtype=torch.uint64)
        unused = lse.new_empty(0)
        return _overload(ATEN_FLASH_BACKWARD)(
            grad_output, query, key, value, output, lse, *self._positional(), rng_state, unused, **self._named()
        )

    def _positional(self) -> tuple[Tensor, Tensor, int, int, float, bool]:
        dropout = 0.0
        return self.cu_seqlens_q, self.cu_seqlens_k, self.max_seqlen_q, self.max_seqlen_k, dropout, self.causal

    def _named(self) -> dict[str, float | None]:
        return {
            "scale": self.scale,
            "window_size_left": self.window_size_left,
            "window_size_right": self.window_size_right,
        }


@dataclass(frozen=True)
class FlashAttnBackward:
    """The backward kernels of flash-attn 2 and 3, with no dropout. They take the output and the log-sum-exp.

    The fields have the names of `flash_attn_varlen_func`'s arguments. flash-attn is optional, so its private names are
    not among those above.
    """

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    softmax_scale: float
    causal: bool
    window_size: tuple[int, int]
    softcap: float

    def version2(self, grad_output: Tensor, states: _States, output: Tensor, lse: Tensor) -> _States:
        """Return the gradients of the query, key and value. The head size must divide by 8."""
        kernel = PrivateName("flash_attn.flash_attn_interface:_flash_attn_varlen_backward").get()
        gradients = _empty_gradients(states)
        kernel(
            grad_output,
            *states,
            output,
            lse,
            *gradients,
            self.cu_seqlens_q,
            self.cu_seqlens_k,
            self.max_seqlen_q,
            self.max_seqlen_k,
            dropout_p=0.0,
            softmax_scale=self.softmax_scale,
            causal=self.causal,
            window_size_left=self.window_size[0],
            window_size_right=self.window_size[1],
            softcap=self.softcap,
            alibi_slopes=None,
            deterministic=False,
        )
        return gradients

    def version3(self, grad_output: Tensor, states: _States, output: Tensor, lse: Tensor) -> _States:
        """Return the gradients of the query, key and value."""
        kernel = PrivateName("flash_attn_interface:_flash_attn_backward").get()
        gradients = _empty_gradients(states)
        bounds = (self.cu_seqlens_q, self.cu_seqlens_k)
        used_lengths = (None, None)
        longest = (self.max_seqlen_q, self.max_seqlen_k)
        # Builds from before the kernel became a torch operator take the window as one argument.
        window = (self.window_size,) if "window_size" in inspect.signature(kernel).parameters else self.window_size
        settings = (self.softmax_scale, self.causal, *window, self.softcap)
        kernel(grad_output, *states, output, lse, *bounds, *used_lengths, *longest, *gradients, *settings)
        return gradients


def _empty_gradients(states: _States) -> _States:
    query, key, value = states
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def flash4_backward_kernel() -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    """Return flash-attn 4's backward, which takes the output and the log-sum-exp as arguments."""
    # flash-attn is optional, so this name is not among those above. tests/cuda/test_flash4.py calls the real one.
    return PrivateName("flash_attn.cute.interface:_flash_attn_bwd").get()


@contextmanager
def compiler_settings_for_flex() -> Iterator[None]:
    """Let FlexAttention compile once for each kind of attention, whatever the lengths."""
    dynamo_patch, shape_patch = _flex_patches()
    with dynamo_patch, shape_patch:
        yield


@functools.cache  # each new patch makes a context variable, which is never freed
def _flex_patches() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    for setting in (SPECIALIZE_FLOAT, RECOMPILE_LIMIT, USE_DUCK_SHAPE):
        setting.get()
    # As symbols, the scale and the cap would not compile. And every kind of attention in the process adds two graphs
    # to one function, which at torch's limit of eight would raise.
    dynamo_patch = PATCH_DYNAMO_CONFIG.get()(specialize_float=True, recompile_limit=128)
    # With shared prefixes there are more keys than queries, though the first call may have as many of each.
    shape_patch = PATCH_SHAPE_CONFIG.get()(use_duck_shape=False)
    return dynamo_patch, shape_patch


def maybe_mark_dynamic(tensor: Tensor, dims: list[int]) -> None:
    """Ask the compiler to treat these sizes as symbols from the first call on."""
    MAYBE_MARK_DYNAMIC.get()(tensor, dims)


def require_all_to_all() -> None:
    """Raise `MissingPrivateName` unless `all_to_all` can run."""
    ALL_TO_ALL.get()
    WAIT_TENSOR.get()


def all_to_all(parts: Tensor, group: Any) -> Tensor:
    """Send slice i of the first dimension to rank i, in a way that autograd and the compiler can follow."""
    # The compiler traces an import statement. At `PrivateName.get` it would break the graph.
    from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor

    return wait_tensor(all_to_all_single_autograd(parts.contiguous(), None, None, group))
