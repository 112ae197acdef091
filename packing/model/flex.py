"""FlexAttention over a whole pack, for what the flash kernels lack: float32, older GPUs, large heads, soft-capping."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from packing.model.batch import Segments
from packing.model.kernels import Options

_BLOCK = 128


@torch._dynamo.config.patch(specialize_float=True)  # as symbols, the scale and the cap would not compile
def flex(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: Options) -> Tensor:
    tokens, cap = len(query), options.softcap
    # With one block, torch would compile again, and would pick its kernel for decoding.
    padded = max(tokens + -tokens % _BLOCK, 2 * _BLOCK)
    states = (F.pad(each, (0, 0, 0, 0, 0, padded - tokens)).transpose(0, 1)[None] for each in (query, key, value))
    output, extras = _compiled()(
        *states,
        score_mod=None if cap is None else lambda score, *_: torch.tanh(score / cap) * cap,
        block_mask=block_mask(segments.cu_seqlens, padded, options.window),
        scale=options.scale,
        enable_gqa=True,
        return_aux=AuxRequest(lse=options.sinks is not None),
    )
    if options.sinks is not None:  # a sink takes probability and has no value
        output = output * torch.sigmoid(extras.lse - options.sinks[:, None])[..., None].to(output.dtype)
    return output[0, :, :tokens].transpose(0, 1)


def block_mask(cu_seqlens: Tensor, padded: int, window: int | None) -> BlockMask:
    """Made from the first key that each query sees, and never token by token. The padding is a segment of its own."""
    places = torch.arange(padded, dtype=torch.int32, device=cu_seqlens.device)
    first_key = cu_seqlens[torch.searchsorted(cu_seqlens, places, right=True) - 1]
    if window is not None:
        first_key = torch.maximum(first_key, places - window + 1)
    starts = places[::_BLOCK]
    # `first_key` never falls, so a block's first query sees furthest back, and its last query least far.
    touched = (starts + _BLOCK > first_key[::_BLOCK, None]) & (starts <= starts[:, None])
    whole = (starts >= first_key[_BLOCK - 1 :: _BLOCK, None]) & (starts < starts[:, None])

    def visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= first_key[query])

    return BlockMask.from_kv_blocks(*_listed(touched & ~whole), *_listed(whole), _BLOCK, visible)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries, how many blocks of keys are set, and which."""
    flags = blocks[None, None].int()
    return flags.sum(-1, dtype=torch.int32), flags.argsort(dim=-1, descending=True, stable=True).int()


@functools.cache
def _compiled() -> Callable[..., Any]:
    """Uncompiled, it would make every score of the pack at once."""
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)
