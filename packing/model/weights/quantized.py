"""QLoRA's frozen 4-bit layers, on bitsandbytes' kernels.

bitsandbytes' own layer keeps the scales beside the parameter, where FSDP, the meta device and the compiler do not see
them. Here the codes and the scales are two plain parameters of bytes, and `weight` is made from them on demand.
"""

import functools
import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from packing.core.errors import missing_extra
from packing.model.weights.reward_model import score_layer_of
from packing.model.weights.towers import towers_of


class Format(NamedTuple):
    """How a matrix is quantized."""

    code: str  # "nf4" or "fp4"
    block_size: int  # the number of weights that share a scale
    passes: int = 1  # each pass after the first quantizes what those before it have rounded away


NF4 = Format("nf4", 64)


def import_bitsandbytes(needed_by: str) -> ModuleType:
    """Import the library, which registers its operators. If it is missing, the error names `needed_by`."""
    try:
        import bitsandbytes
    except ImportError:
        raise missing_extra(needed_by, library="bitsandbytes", extra="qlora") from None
    return bitsandbytes


class QuantizedBytes(nn.Module):
    """A module with 4-bit weights."""

    codes: Tensor  # bytes, with block_size / 2 in the last dimension
    scales: Tensor  # the bytes of one float32 for each block, with 4 in the last dimension


class Quantized(QuantizedBytes):
    """A 4-bit linear layer. It stays an instance of its former class, which peft and the models look for.

    Its codes and its scales have a row for each block of each pass.
    """

    bias: Tensor | None
    format: Format
    matrix_shape: tuple[int, int]  # [out, in]

    @property
    def weight(self) -> Tensor:
        """The dequantized weight in float32, laid out as the former class has it."""
        matrix = dequantize_matrix(self.codes, self.scales, *self.format, self.matrix_shape, torch.float32)
        return matrix.T if isinstance(self, Conv1D) else matrix

    def forward(self, states: Tensor) -> Tensor:
        device_type = states.device.type
        if not states.is_meta and torch.is_autocast_enabled(device_type):
            states = states.to(torch.get_autocast_dtype(device_type))
        output = _QuantizedMatmul.apply(states, self.codes, self.scales, *self.format, self.matrix_shape)
        return output if self.bias is None else output + self.bias.to(output.dtype)


class _QuantizedMatmul(torch.autograd.Function):
    """`states @ weight.T`. Backward dequantizes the weight again, so that the full weight is never kept."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        codes: Tensor,
        scales: Tensor,
        code: str,
        block_size: int,
        passes: int,
        shape: tuple[int, int],
    ) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.format = (code, block_size, passes)
        ctx.shape = shape
        return F.linear(states, dequantize_matrix(codes, scales, code, block_size, passes, shape, states.dtype))

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> Any:
        codes, scales = ctx.saved_tensors
        code, block_size, passes = ctx.format
        # In forward's own shape, the compiler would take this for the same computation, and keep forward's result.
        shape = (1, *ctx.shape)
        matrix = dequantize_matrix(codes, scales, code, block_size, passes, shape, output_gradient.dtype)[0]
        return output_gradient @ matrix, None, None, None, None, None, None


def dequantize_matrix(
    codes: Tensor, scales: Tensor, code: str, block_size: int, passes: int, shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """The matrix that the codes and scales stand for. Both are taken as bytes, whatever dtype they are viewed as."""
    code_bytes = (math.prod(shape) + 1) // 2  # of a pass. The rest is padding.
    codes = codes.view(torch.uint8).view(passes, -1, 1)
    scales = scales.view(torch.float32).view(passes, -1)
    dequantize_4bit = torch.ops.bitsandbytes.dequantize_4bit
    matrix = dequantize_4bit(codes[0, :code_bytes], scales[0], block_size, code, shape, dtype)
    for index in range(1, passes):
        matrix = matrix + dequantize_4bit(codes[index, :code_bytes], scales[index], block_size, code, shape, dtype)
    return matrix


def quantizable_layers(model: PreTrainedModel, passes: int = 1) -> dict[str, Format]:
    """The linear layers that transformers would quantize, less the towers', by name."""
    spared = {model.get_output_embeddings(), score_layer_of(model)}
    for tower in towers_of(model).values():
        spared.update(tower.modules())
    return {
        name: NF4._replace(passes=passes)
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D) and module not in spared
    }


def formats_of(model: nn.Module) -> dict[str, Format]:
    """The format of each quantized layer, by the name that the layer has without an adapter."""
    return {
        name.removesuffix(".base_layer"): module.format
        for name, module in model.named_modules()
        if isinstance(module, Quantized)
    }


def quantize(model: nn.Module, formats: Mapping[str, Format], device: torch.device | None = None) -> None:
    """Quantize the named layers in place, except those that train. `device` is a faster one to do the work on."""
    import_bitsandbytes("model.quantize")
    for name, layer_format in formats.items():
        layer: Any = model.get_submodule(name)
        layer = getattr(layer, "base_layer", layer)
        if isinstance(layer, Quantized) or layer.weight.requires_grad:
            continue
        matrix = layer.weight.T if isinstance(layer, Conv1D) else layer.weight  # [out, in]
        work_device = matrix.device if matrix.is_meta else device
        codes, scales = quantize_matrix(matrix.to(work_device), layer_format)
        _make_quantized(
            layer,
            former_class=type(layer),
            codes=codes.to(matrix.device),
            scales=scales.to(matrix.device),
            layer_format=layer_format,
            shape=tuple(matrix.shape),
        )


def round_to_nf4(layer: nn.Module, weight: Tensor, layer_format: Format = NF4) -> Tensor:
    """What `weight` becomes, in float32, when `layer` is quantized with it."""
    import_bitsandbytes("model.quantize")
    matrix = weight.T if isinstance(layer, Conv1D) else weight
    codes, scales = quantize_matrix(matrix, layer_format)
    matrix = dequantize_matrix(codes, scales, *layer_format, tuple(matrix.shape), torch.float32)
    return matrix.T if isinstance(layer, Conv1D) else matrix


def adopt_stored_4bit(model: nn.Module) -> None:
    """Turn the 4-bit layers that transformers has loaded into `Quantized` ones with the same codes."""
    library = import_bitsandbytes("A base that is stored quantized")
    layers = [module for module in model.modules() if isinstance(module, library.nn.Linear4bit)]
    for layer in layers:
        state = layer.weight.quant_state
        scales = state.absmax
        if state.nested:  # double quantization: the scales are quantized too
            scales = library.functional.dequantize_blockwise(state.absmax, state.state2) + state.offset
        was_conv1d = getattr(layer, "source_cls", None) is Conv1D
        layer.quant_state = None
        layer.nf, layer.nx = state.shape  # `Conv1D`'s names for the sizes
        _make_quantized(
            layer,
            former_class=Conv1D if was_conv1d else nn.Linear,
            codes=layer.weight.data,
            scales=scales,
            layer_format=Format(state.quant_type, state.blocksize),
            shape=tuple(state.shape),
        )


def dequantize(module: nn.Module) -> None:
    """Turn every quantized layer below `module` back into its former class, with a float32 weight that trains."""
    for layer in _quantized_layers(module):
        weight = layer.weight.contiguous()
        del layer.codes
        del layer.scales
        _, former_class = type(layer).__bases__
        layer.__class__ = former_class
        layer.register_parameter("weight", nn.Parameter(weight))


def view_quantized_bytes_as(model: nn.Module, dtype: torch.dtype) -> None:
    """Label the codes and scales as `dtype`, without changing a byte.

    FSDP casts a layer's weights to the compute dtype as it gathers them, unless they have that dtype already.
    """
    for module in model.modules():
        if isinstance(module, QuantizedBytes):
            module.codes = nn.Parameter(module.codes.data.view(dtype), requires_grad=False)
            module.scales = nn.Parameter(module.scales.data.view(dtype), requires_grad=False)


def _quantized_layers(module: nn.Module) -> list[Quantized]:
    return [layer for layer in module.modules() if isinstance(layer, Quantized)]


def quantize_matrix(matrix: Tensor, layer_format: Format) -> tuple[Tensor, Tensor]:
    """The matrix's codes and scales, as bitsandbytes lays them out, one pass after the other."""
    code, block_size, passes = layer_format
    codes, scales = torch.ops.bitsandbytes.quantize_4bit(matrix.contiguous(), block_size, code, torch.uint8)
    if passes == 1:
        return codes, scales
    rounded = dequantize_matrix(codes, scales, code, block_size, 1, tuple(matrix.shape), torch.float32)
    later_codes, later_scales = quantize_matrix(matrix.float() - rounded, layer_format._replace(passes=passes - 1))
    return torch.cat([codes, later_codes]), torch.cat([scales, later_scales])


def _make_quantized(
    layer: Any, *, former_class: Any, codes: Tensor, scales: Tensor, layer_format: Format, shape: tuple[int, ...]
) -> None:
    """Replace the layer's weight by codes and scales. Both get a row for each block, so that FSDP can shard them."""
    del layer.weight
    layer.__class__ = _quantized_class(former_class)
    layer.format = layer_format
    layer.matrix_shape = shape
    blocks = len(scales)  # of all passes
    padding = blocks * layer_format.block_size // 2 - codes.nbytes  # the last block of each pass may be short
    padded_codes = F.pad(codes.view(torch.uint8).view(layer_format.passes, -1), (0, padding // layer_format.passes))
    layer.codes = nn.Parameter(padded_codes.view(blocks, -1), requires_grad=False)
    layer.scales = nn.Parameter(scales.float().view(-1, 1).view(torch.uint8), requires_grad=False)


@functools.cache
def _quantized_class(former_class: type) -> type:
    return type(former_class.__name__, (Quantized, former_class), {})
