"""QLoRA's frozen 4-bit layers, on bitsandbytes' kernels.

Its own layer keeps the scales beside the parameter, where FSDP, the meta device and the compiler do not see them. Here
the codes and the scales are two plain parameters of bytes, and `weight` is made from them on demand.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from packing.core.errors import PackingError
from packing.model.weights.towers import towers_of

Format = tuple[str, int]  # the code, and the weights that share a scale
NF4: Format = ("nf4", 64)


def bitsandbytes(key: str) -> Any:
    try:
        import bitsandbytes
    except ImportError:
        raise PackingError(f"{key} needs bitsandbytes: install this package with its `qlora` extra.") from None
    return bitsandbytes


def quantizable(model: Any) -> dict[str, Format]:
    """By name, the layers that transformers would quantize, less the towers'. Stacked experts are none of them."""
    spared = {model.get_output_embeddings(), *(each for tower in towers_of(model).values() for each in tower.modules())}
    return {
        name: NF4 for name, each in model.named_modules() if type(each) in (nn.Linear, Conv1D) and each not in spared
    }


def formats_of(model: nn.Module) -> dict[str, Format]:
    return {name.removesuffix(".base_layer"): e.format for name, e in model.named_modules() if isinstance(e, Quantized)}


def _dequantized(codes: Tensor, scales: Tensor, form: Format, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    count = math.prod(shape)
    codes = codes.view(torch.uint8).view(-1, 1)[: (count + 1) // 2]
    return torch.ops.bitsandbytes.dequantize_4bit(
        codes, scales.view(torch.float32).view(-1), form[1], form[0], shape, dtype
    )


class _Product(torch.autograd.Function):
    """Backward makes the weight again, so that it is never kept."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, codes: Tensor, scales: Tensor, form: Format, shape: tuple[int, int]
    ) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.form, ctx.shape = form, shape
        return F.linear(states, _dequantized(codes, scales, form, shape, states.dtype))

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> Any:
        codes, scales = ctx.saved_tensors
        # In another shape, or the compiler would take it for forward's, and keep that.
        return outer @ _dequantized(codes, scales, ctx.form, (1, *ctx.shape), outer.dtype)[0], None, None, None, None


class Quantized(nn.Module):
    """It stays an instance of its former class, which peft and the models look for."""

    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    format: Format
    matrix_shape: tuple[int, int]  # [out, in]

    @property
    def weight(self) -> Tensor:
        weight = _dequantized(self.codes, self.scales, self.format, self.matrix_shape, torch.float32)
        return weight.T if isinstance(self, Conv1D) else weight

    def forward(self, states: Tensor) -> Tensor:
        device = states.device.type
        if not states.is_meta and torch.is_autocast_enabled(device):
            states = states.to(torch.get_autocast_dtype(device))
        output = _Product.apply(states, self.codes, self.scales, self.format, self.matrix_shape)
        return output if self.bias is None else output + self.bias.to(output.dtype)


@functools.cache
def _quantized_class(base: type) -> type:
    return type(base.__name__, (Quantized, base), {})


def _install(layer: Any, base: Any, codes: Tensor, scales: Tensor, form: Format, shape: tuple[int, int]) -> None:
    del layer.weight
    layer.__class__, layer.format, layer.matrix_shape = _quantized_class(base), form, shape
    codes = F.pad(codes.view(torch.uint8).view(-1), (0, len(scales) * form[1] // 2 - codes.nbytes))
    layer.codes = nn.Parameter(codes.view(len(scales), -1), False)
    layer.scales = nn.Parameter(scales.float().view(-1, 1).view(torch.uint8), False)


def quantize(model: nn.Module, formats: Mapping[str, Format], device: torch.device | None = None) -> None:
    """In place, and only what is frozen. `device`: a faster one to do the work on."""
    bitsandbytes("model.quantize")
    for name, (code, block) in formats.items():
        layer: Any = model.get_submodule(name)
        layer = getattr(layer, "base_layer", layer)
        if not isinstance(layer, Quantized) and not layer.weight.requires_grad:
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            given = weight.to(weight.device if weight.is_meta else device).contiguous()
            codes, scales = torch.ops.bitsandbytes.quantize_4bit(given, block, code, torch.uint8)
            _install(
                layer,
                type(layer),
                codes.to(weight.device),
                scales.to(weight.device),
                (code, block),
                tuple(weight.shape),
            )


def rounded(layer: nn.Module, weight: Tensor) -> Tensor:
    """What `weight` is to that layer under NF4, in float32."""
    bitsandbytes("model.quantize")
    matrix = weight.T.contiguous() if isinstance(layer, Conv1D) else weight
    codes, scales = torch.ops.bitsandbytes.quantize_4bit(matrix, NF4[1], NF4[0], torch.uint8)
    matrix = _dequantized(codes, scales, NF4, tuple(matrix.shape), torch.float32)
    return matrix.T if isinstance(layer, Conv1D) else matrix


def adopt_stored(model: nn.Module) -> None:
    """The layers that transformers has loaded in bitsandbytes' 4 bits keep their codes."""
    library = bitsandbytes("A base that is stored quantized")
    for layer in [each for each in model.modules() if isinstance(each, library.nn.Linear4bit)]:
        state, base = layer.weight.quant_state, Conv1D if getattr(layer, "source_cls", None) is Conv1D else nn.Linear
        scales = (
            library.functional.dequantize_blockwise(state.absmax, state.state2) + state.offset
            if state.nested
            else state.absmax
        )
        layer.quant_state, (layer.nf, layer.nx) = None, state.shape
        _install(layer, base, layer.weight.data, scales, (state.quant_type, state.blocksize), tuple(state.shape))


def dequantize(module: nn.Module) -> None:
    for layer in [each for each in module.modules() if isinstance(each, Quantized)]:
        weight = layer.weight.contiguous()
        del layer.codes, layer.scales
        layer.__class__ = type(layer).__bases__[1]
        layer.register_parameter("weight", nn.Parameter(weight))


def store_as(model: nn.Module, dtype: torch.dtype) -> None:
    """FSDP gathers a layer's weights in the compute precision. Bytes that pass for that are not cast."""
    for layer in (each for each in model.modules() if isinstance(each, Quantized)):
        layer.codes, layer.scales = (nn.Parameter(each.data.view(dtype), False) for each in (layer.codes, layer.scales))
