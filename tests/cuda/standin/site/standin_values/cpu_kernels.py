"""The CUDA operators whose CPU kernel is missing, differs, or is too slow."""

import functools

import torch

from standin_values import attention
from standin_values.host import map_leaves

aten = torch.ops.aten
_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm")


def _in_float32(product, *args, out=None, **kwargs):
    """A GPU sums a bfloat16 matmul in float32 and rounds once. This does too, and far faster than the CPU's kernel."""

    def widen(value):
        return value.float() if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16 else value

    result = product(*map_leaves(widen, args), **kwargs)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _depthwise_conv2d(states, weight, _kernel_size, bias, stride, padding, dilation):
    bias = None if bias is None else bias.float()
    return torch.conv2d(states.float(), weight.float(), bias, stride, padding, dilation, groups=states.shape[1])


def _rms_norm(states, shape, weight, eps):
    dims = tuple(range(-len(shape), 0))
    factor = (states.float().square().mean(dims, keepdim=True) + (eps or torch.finfo(torch.float32).eps)).rsqrt()
    return states * factor * (1 if weight is None else weight), factor


def _rms_norm_backward(d_output, states, shape, factor, weight, _wanted):
    dims = tuple(range(-len(shape), 0))
    normed = states * factor
    d_normed = d_output.float() * (1 if weight is None else weight)
    d_states = (d_normed - normed * (d_normed * normed).mean(dims, keepdim=True)) * factor
    return d_states, (d_output * normed).reshape(-1, *shape).sum(0)


def _embedding_bag(*args, **kwargs):
    """The other results, which only serve backward, have other shapes on the CPU."""
    return _in_float32(aten._embedding_bag_forward_only, *args, **kwargs)[0]


CPU_KERNELS = {
    "_embedding_bag_forward_only": _embedding_bag,
    "_flash_attention_forward": attention.varlen,
    "_flash_attention_backward": attention.varlen_backward,
    "_scaled_dot_product_flash_attention": attention.flash,
    "_scaled_dot_product_flash_attention_backward": attention.flash_backward,
    "_scaled_dot_product_efficient_attention": attention.efficient,
    "_scaled_dot_product_efficient_attention_backward": attention.efficient_backward,
    "_conv_depthwise2d": _depthwise_conv2d,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "histc": lambda values, *bins: torch.histc(values.double(), *bins),  # the CPU's takes no integers
    "log_sigmoid_backward": lambda d_output, values, _: d_output * torch.sigmoid(-values),  # CUDA's keeps no buffer
    **{name: functools.partial(_in_float32, getattr(aten, name)) for name in _MATMULS},
}
