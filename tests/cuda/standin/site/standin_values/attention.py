"""What CUDA's attention kernels compute, by their documented rules and in float32. Dropout is left out.

Unless a function says otherwise, a query, key or value is [..., heads, tokens, size].
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

aten = torch.ops.aten
_LONG_SEGMENT = 512


@dataclass(frozen=True)
class Rule:
    """Which keys a query sees, and how it scores them."""

    causal: bool
    scale: float | None
    window_left: int | None = None  # None or -1: no limit
    window_right: int | None = None
    bias: torch.Tensor | None = None
    queries_are_last: bool = True  # where there are more keys than queries; else they are the first

    def scale_for(self, query):
        return query.shape[-1] ** -0.5 if self.scale is None else self.scale

    def scores(self, query, key):
        scores = query.float() @ _for_each_head(key, query).mT * self.scale_for(query)
        queries, keys = scores.shape[-2:]
        first_query = keys - queries if self.queries_are_last else 0
        distance = torch.arange(keys) - torch.arange(first_query, first_query + queries)[:, None]
        hidden = distance > (0 if self.causal else _limit(self.window_right, keys))
        hidden |= -distance > _limit(self.window_left, keys)
        if self.bias is not None:
            scores = scores + self.bias
        return scores.masked_fill(hidden, -torch.inf)

    def suits_cpu_flash(self, query, key):
        """The CPU's own flash kernel takes only the plain causal rule, and is far faster on a long segment."""
        plain = self.causal and self.window_left in (None, -1) and self.bias is None
        return plain and query.ndim == 3 and query.shape[-2] == key.shape[-2] > _LONG_SEGMENT


def _limit(window, keys):
    return keys if window is None or window < 0 else window


def _for_each_head(states, query):
    return states.float().repeat_interleave(query.shape[-3] // states.shape[-3], -3)


def attend(query, key, value, rule):
    """The output, and the log-sum-exp of each query's scores."""
    if rule.suits_cpu_flash(query, key):
        batch = (states.float()[None] for states in (query, key, value))
        output, lse = aten._scaled_dot_product_flash_attention_for_cpu(*batch, 0.0, True, scale=rule.scale)
        return output[0], lse[0]
    scores = rule.scores(query, key)
    return scores.softmax(-1).nan_to_num() @ _for_each_head(value, query), scores.logsumexp(-1)


def attend_backward(d_output, query, key, value, output, lse, rule):
    """The gradients of the query, key and value. Like a flash kernel, it trusts the given output and log-sum-exp."""
    if rule.suits_cpu_flash(query, key):
        batch = (tensor.float()[None].contiguous() for tensor in (d_output, query, key, value, output, lse))
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(*batch, 0.0, True, scale=rule.scale)
        return [gradient[0] for gradient in gradients]

    def for_each_key_head(gradient):
        return gradient.unflatten(-3, (key.shape[-3], -1)).sum(-3)

    d_output = d_output.float()
    probabilities = (rule.scores(query, key) - lse[..., : query.shape[-2], None]).exp().nan_to_num()
    d_probabilities = d_output @ _for_each_head(value, query).mT
    d_scores = probabilities * (d_probabilities - (d_output * output).sum(-1, keepdim=True)) * rule.scale_for(query)
    return (
        d_scores @ _for_each_head(key, query),
        for_each_key_head(d_scores.mT @ query.float()),
        for_each_key_head(probabilities.mT @ d_output),
    )


def _segments(bounds, longest, *tensors):
    """For each segment, its part of each tensor. Those are [tokens, heads, ...], and the parts [heads, tokens, ...]."""
    lengths = bounds.diff().tolist()
    # A real kernel would leave tokens out in silence.
    assert bounds[0] == 0 and bounds[-1] == len(tensors[0]) and max(lengths) <= longest, (bounds, longest)
    return zip(*(tensor.transpose(0, 1).split(lengths, 1) for tensor in tensors), strict=True)


def _varlen_rule(causal, scale=None, window_size_left=None, window_size_right=None):
    return Rule(causal, scale, window_size_left, window_size_right)


def varlen(query, key, value, query_bounds, key_bounds, longest_query, longest_key, _dropout, causal, _, **options):
    rule = _varlen_rule(causal, **options)
    queries = _segments(query_bounds, longest_query, query)
    keys = _segments(key_bounds, longest_key, key, value)
    results = [attend(*query_side, *key_side, rule) for query_side, key_side in zip(queries, keys, strict=True)]
    outputs, sums = zip(*results, strict=True)
    return torch.cat(outputs, 1).transpose(0, 1), torch.cat(sums, 1)


def varlen_backward(d_output, query, key, value, output, lse, *arguments, **options):
    query_bounds, key_bounds, longest_query, longest_key, _dropout, causal, *_random_state = arguments
    rule = _varlen_rule(causal, **options)
    queries = _segments(query_bounds, longest_query, d_output, query, output, lse.T)
    keys = _segments(key_bounds, longest_key, key, value)
    gradients = [
        attend_backward(d_output_part, query_part, *key_side, output_part, lse_part, rule)
        for (d_output_part, query_part, output_part, lse_part), key_side in zip(queries, keys, strict=True)
    ]
    return [torch.cat(parts, 1).transpose(0, 1) for parts in zip(*gradients, strict=True)]


def flash(query, key, value, _dropout=0.0, causal=False, _debug_mask=False, scale=None):
    return attend(query, key, value, Rule(causal, scale))


def flash_backward(d_output, query, key, value, output, lse, *arguments, scale=None):
    *_bounds, _dropout, causal, _seed, _offset = arguments
    return attend_backward(d_output, query, key, value, output, lse, Rule(causal, scale))


def efficient(query, key, value, bias, _with_lse, _dropout=0.0, causal=False, scale=None):
    output, lse = attend(query, key, value, Rule(causal, scale, bias=bias, queries_are_last=False))
    return output, F.pad(lse, (0, -lse.shape[-1] % 32))  # as CUDA's is


def efficient_backward(
    d_output, query, key, value, bias, output, lse, _seed, _offset, _dropout, _wanted, causal=False, scale=None
):
    rule = Rule(causal, scale, bias=bias, queries_are_last=False)
    return attend_backward(d_output, query, key, value, output, lse, rule)
