"""The CPU's flash kernel as a forward and a backward function, for segments that have more keys than queries.

Its causal rule needs as many keys as queries. So a segment attends to its prefix with no mask, and to itself causally,
and the two results are merged. It has no sliding window, soft-capping or dropout.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from packing.compat.torch_attention import CPU_FLASH_BACKWARD, CPU_FLASH_FORWARD
from packing.model.attention.kernels import AttentionOptions, States, key_boundaries, merge_by_lse
from packing.model.batch import Segments

_NO_DROPOUT = 0.0


def cpu_flash_forward(states: States, segments: Segments, options: AttentionOptions) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp of each query's scores, [heads, tokens]."""
    kernel = CPU_FLASH_FORWARD.get()
    query, key, value = map(_as_batch, states)
    outputs = []
    lses = []
    for queries, pieces in _pieces(segments, options.causal):
        results = []
        for keys, causal in pieces:
            output, lse = kernel(
                query[:, :, queries], key[:, :, keys], value[:, :, keys], _NO_DROPOUT, causal, scale=options.scale
            )
            results.append((output[0].transpose(0, 1), lse[0]))
        output, lse = results[0] if len(results) == 1 else merge_by_lse(*results)
        outputs.append(output)
        lses.append(lse)
    return torch.cat(outputs), torch.cat(lses, dim=1)


def cpu_flash_backward(
    grad_output: Tensor, states: States, output: Tensor, lse: Tensor, segments: Segments, options: AttentionOptions
) -> States:
    kernel = CPU_FLASH_BACKWARD.get()
    query, key, value = map(_as_batch, states)
    grad_query, grad_key, grad_value = (tensor.new_zeros(tensor.shape) for tensor in states)
    for queries, pieces in _pieces(segments, options.causal):
        for keys, causal in pieces:
            gradients = kernel(
                _as_batch(grad_output[queries]),
                query[:, :, queries],
                key[:, :, keys],
                value[:, :, keys],
                _as_batch(output[queries]),
                lse[None, :, queries],
                _NO_DROPOUT,
                causal,
                scale=options.scale,
            )
            totals = (grad_query[queries], grad_key[keys], grad_value[keys])
            for total, gradient in zip(totals, gradients, strict=True):
                _as_batch(total).add_(gradient)
    return grad_query, grad_key, grad_value


def _as_batch(states: Tensor) -> Tensor:
    """[tokens, heads, size] → [1, heads, tokens, size]. The kernel reads a head's values as if they were adjacent."""
    if states.stride(-1) != 1:
        states = states.contiguous()
    return states.transpose(0, 1)[None]


def _pieces(segments: Segments, causal: bool) -> Iterator[tuple[slice, list[tuple[slice, bool]]]]:
    """Yield each segment's queries, with the pieces of its keys and whether each piece is attended to causally."""
    query_start = 0
    key_start = 0
    for length, key_length in zip(segments.lengths, key_boundaries(segments).lengths, strict=True):
        key_stop = key_start + key_length
        prefix_stop = key_stop - length if causal else key_stop
        pieces = [(slice(key_start, prefix_stop), False), (slice(prefix_stop, key_stop), True)]
        yield slice(query_start, query_start + length), [piece for piece in pieces if piece[0].stop > piece[0].start]
        query_start += length
        key_start = key_stop
