"""CPU stand-ins for the GPU kernels. Each has the real one's signature, and enforces its documented limits."""

import sys
import types

import torch
from torch.nn.attention import flex_attention

from packing.model.attention import backends, flex


def _scores(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, left, right, softcap=0.0):
    """[heads, queries, keys], with -inf where hidden."""
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert q.dim() == k.dim() == 3 and k.shape == v.shape and q.shape[2] == k.shape[2] <= 256
    assert q.shape[1] % k.shape[1] == 0
    assert cu_q.dtype == cu_k.dtype == torch.int32 and cu_q.shape == cu_k.shape
    assert cu_q[0] == cu_k[0] == 0 and (cu_q[-1], cu_k[-1]) == (len(q), len(k))
    assert type(max_q) is type(max_k) is int and max_q >= cu_q.diff().max() and max_k >= cu_k.diff().max()
    if causal:
        right = 0
    left, right = (-1 if side is None else side for side in (left, right))
    scores = torch.einsum("qhd,khd->hqk", q.float(), _repeated(k, q)) * (scale or q.shape[2] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    sizes = list(zip(cu_q.diff().tolist(), cu_k.diff().tolist(), strict=True))
    if not causal and left < 0 and right < 0:  # a segment may then have more queries than keys
        return scores.masked_fill(
            ~torch.block_diag(*(torch.ones(size, dtype=torch.bool) for size in sizes)), -torch.inf
        )
    places = [place for stop, (n, _) in zip(cu_k.tolist()[1:], sizes, strict=True) for place in range(stop - n, stop)]
    behind = torch.tensor(places)[:, None] - torch.arange(len(k))  # masks are aligned to the bottom right
    same = torch.block_diag(*(torch.ones(size, dtype=torch.bool) for size in sizes))
    return scores.masked_fill(~same | ((behind > left) & (left >= 0)) | ((-behind > right) & (right >= 0)), -torch.inf)


def _repeated(states, q):
    return states.float().repeat_interleave(q.shape[1] // states.shape[1], 1)


@torch.autocast("cpu", enabled=False)
def _forward(q, k, v, *settings):
    scores = _scores(q, k, v, *settings)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), _repeated(v, q)).to(q.dtype), scores.logsumexp(-1)


@torch.autocast("cpu", enabled=False)
def _backward(outer, q, k, v, out, lse, *settings):
    """As flash attention does it: from the output and the log-sum-exp that it is given."""
    assert lse.shape == (q.shape[1], len(q)) and lse.dtype == torch.float32 and out.shape == outer.shape == q.shape
    # Plain autograd is switched off inside an operator.
    scores, to_states = torch.func.vjp(lambda q, k: _scores(q, k, v, *settings), q, k)
    weights = (scores - lse[..., None]).exp()
    outer = outer.float()
    slope = weights * (torch.einsum("qhd,khd->hqk", outer, _repeated(v, q)) - (outer * out).sum(-1).T[..., None])
    d_value = torch.einsum("hqk,qhd->khd", weights, outer).unflatten(1, (v.shape[1], -1)).sum(2)
    return *to_states(slope), d_value.to(v.dtype)


def flash2(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, return_attn_probs=False,
):  # fmt: skip
    """flash-attn 2.8.3, as is the next."""
    assert isinstance(softcap, float) and not (softcap and dropout_p) and None not in window_size
    bounds = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    output, lse = _forward(q, k, v, *bounds, softmax_scale, causal, *window_size, softcap)
    return (output, lse, None) if return_attn_probs else output


def flash2_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
    softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes, deterministic, rng_state=None,
):  # fmt: skip
    assert q.shape[2] % 8 == 0 and isinstance(softmax_scale, float) and dropout_p == 0 and alibi_slopes is None
    bounds = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    settings = (softmax_scale, causal, window_size_left, window_size_right, softcap)
    gradients = _backward(dout, q, k, v, out, softmax_lse, *bounds, *settings)
    for target, gradient in zip((dq, dk, dv), gradients, strict=True):
        target.copy_(gradient)


def flash3(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
    softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, return_attn_probs=False,
):  # fmt: skip
    assert seqused_q is seqused_k is None
    bounds = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    results = flash2(q, k, v, *bounds, 0.0, softmax_scale, causal, window_size, softcap, return_attn_probs)
    return results[:2] if return_attn_probs else results


def flash3_backward(
    dout, q, k, v, out, softmax_lse, cu_seqlens_q=None, cu_seqlens_k=None, sequed_q=None, sequed_k=None,
    max_seqlen_q=None, max_seqlen_k=None, dq=None, dk=None, dv=None, softmax_scale=None, is_causal=False,
    window_size_left=-1, window_size_right=-1, softcap=0.0, deterministic=False,
):  # fmt: skip
    assert sequed_q is sequed_k is None
    bounds = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    settings = (0.0, softmax_scale, is_causal, window_size_left, window_size_right, softcap, None, deterministic)
    flash2_backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, *bounds, *settings)


def flash4(
    q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, softmax_scale=None,
    causal=False, window_size=(None, None), softcap=0.0, return_lse=False,
):  # fmt: skip
    """flash-attn-4 4.0.0b43, as is the next."""
    assert qv is None and -1 not in window_size
    bounds = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    output, lse = _forward(q, k, v, *bounds, softmax_scale, causal, *window_size, softcap)
    return output, lse if return_lse else None


def flash4_backward(
    q, k, v, out, dout, lse, softmax_scale=None, causal=False, softcap=0.0, window_size_left=None,
    window_size_right=None, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
):  # fmt: skip
    settings = (softmax_scale, causal, window_size_left, window_size_right, softcap)
    return _backward(dout, q, k, v, out, lse, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *settings)


def _aten_settings(states, bounds, dropout, causal, scale=None, window_size_left=None, window_size_right=None):
    assert dropout == 0 and states[0].shape[2] % 8 == 0 and all(tensor.stride(2) == 1 for tensor in states)
    return *bounds, scale, causal, window_size_left, window_size_right


def _aten_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, _debug, **options):
    settings = _aten_settings((q, k, v), (cu_q, cu_k, max_q, max_k), dropout, causal, **options)
    return *_forward(q, k, v, *settings), torch.zeros(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def _aten_backward(outer, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, _rng, _unused, **options):
    settings = _aten_settings((q, k, v), (cu_q, cu_k, max_q, max_k), dropout, causal, **options)
    return _backward(outer, q, k, v, out, lse, *settings)


def install(monkeypatch):
    """Makes the CPU pass for an H100 with every package. Returns a library to destroy afterwards."""
    modules = {
        "flash_attn": {"flash_attn_varlen_func": flash2},
        "flash_attn.flash_attn_interface": {"_flash_attn_varlen_backward": flash2_backward},
        "flash_attn_interface": {"flash_attn_varlen_func": flash3, "_flash_attn_backward": flash3_backward},
        "flash_attn.cute": {"flash_attn_varlen_func": flash4},
        "flash_attn.cute.interface": {"_flash_attn_bwd": flash4_backward},
    }
    for name, functions in modules.items():
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
        vars(sys.modules[name]).update(functions)
    monkeypatch.setattr(backends, "capability", lambda device: (9, 0))
    # FlexAttention is torch's own, unfused. It has a backward on a CPU too, which it declines to use.
    monkeypatch.setattr(flex, "_compiled_flex_attention", lambda: flex_attention.flex_attention)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _aten_forward, "CPU")
    library.impl("_flash_attention_backward", _aten_backward, "CPU")
    return library
