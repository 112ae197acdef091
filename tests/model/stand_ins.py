"""CPU stand-ins for the two GPU kernels. Each enforces the real kernel's documented limits."""

from itertools import pairwise

import torch


def _attend(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, left, right, softcap=0.0):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert q.dim() == k.dim() == 3 and k.shape == v.shape and q.shape[2] == k.shape[2] <= 256
    assert q.shape[1] % k.shape[1] == 0
    assert cu_q.dtype == cu_k.dtype == torch.int32 and torch.equal(cu_q, cu_k)
    assert cu_q[0] == 0 and cu_q[-1] == len(q) == len(k)
    assert type(max_q) is type(max_k) is int and min(max_q, max_k) >= cu_q.diff().max()
    right = 0 if causal else right
    outputs = []
    with torch.autocast("cpu", enabled=False):
        k, v = (each.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        for a, b in pairwise(cu_q.tolist()):
            scores = torch.einsum("qhd,khd->hqk", q[a:b].float(), k[a:b]) * (scale or q.shape[2] ** -0.5)
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            behind = torch.arange(b - a)[:, None] - torch.arange(b - a)
            hidden = ((behind > left) & (left >= 0)) | ((-behind > right) & (right >= 0))
            outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v[a:b]))
    return torch.cat(outputs).to(q.dtype)


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
    block_table=None,
):
    """The signature of flash-attn 2.8.3."""
    assert isinstance(softcap, float) and not (softcap and dropout_p)
    assert alibi_slopes is None and block_table is None and not return_attn_probs
    bounds = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _attend(q, k, v, *bounds, softmax_scale, causal, *window_size, softcap)


def _aten_attend(q, k, v, bounds, dropout, causal, scale=None, window_size_left=None, window_size_right=None, **_):
    assert dropout == 0 and q.shape[2] % 8 == 0 and q.stride(2) == k.stride(2) == v.stride(2) == 1
    window = [-1 if side is None else side for side in (window_size_left, window_size_right)]
    return _attend(q, k, v, *bounds, scale, causal, *window)


def _forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, _debug, **options):
    output = _aten_attend(q, k, v, (cu_q, cu_k, max_q, max_k), dropout, causal, **options)
    return (
        output,
        torch.zeros(q.shape[1], len(q)),
        torch.zeros(2, dtype=torch.uint64),
        torch.empty(0),
        torch.empty(0),
    )


def _backward(outer, q, k, v, _out, _lse, cu_q, cu_k, max_q, max_k, dropout, causal, _rng, _unused, **options):
    def attend(*states):
        return _aten_attend(*states, (cu_q, cu_k, max_q, max_k), dropout, causal, **options)

    return torch.func.vjp(attend, q, k, v)[1](outer)  # plain autograd is switched off inside an operator


def register_aten_kernels():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
    return library
