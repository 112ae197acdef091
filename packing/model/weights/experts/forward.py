"""Running all of a layer's experts as grouped matmuls: in full precision or 4 bits, with an adapter or without."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from packing.compat.weights import apply_gate, apply_post_expert_norm, is_stacked_experts
from packing.model.weights.experts.fan_out import FanOut, copy_rows, fan_out, sum_copies
from packing.model.weights.experts.grouped import ALIGNMENT, grouped_matmul, uses_torch_kernel, why_triton_fails
from packing.model.weights.experts.nf4 import QuantizedStack, held_here
from packing.model.weights.subclassing import replace_forward


class LowRank(NamedTuple):
    """An adapter's update of one stack: `scale * first @ second`."""

    first: Tensor  # [experts, in, rank]
    second: Tensor  # [experts, rank, out]
    scale: float


def experts_of(module: nn.Module) -> list[Any]:
    """The modules below `module` that hold all of a layer's experts, stacked in 3-D weights."""
    return [submodule for submodule in module.modules() if is_stacked_experts(submodule)]


def stack_widths(experts: Any) -> tuple[int, ...]:
    """The model's width and an expert's inner width, in either order."""
    down = experts.down_proj
    return down.matrix_shape if isinstance(down, QuantizedStack) else tuple(down.shape[1:])


def use_grouped_matmuls(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Give the model's experts this module's forward pass, in `dtype`. With None they follow autocast."""
    for experts in experts_of(model):
        if "compute_dtype" not in vars(experts):
            replace_forward(experts, _forward)
        experts.compute_dtype = dtype


def why_experts_run_one_by_one(model: nn.Module, device: torch.device, dtype: torch.dtype) -> str | None:
    """Check the kernel that the model's experts need on this GPU. Return the reason if a loop runs in its place."""
    widths = {stack_widths(experts) for experts in experts_of(model)}
    if device.type != "cuda" or all(uses_torch_kernel(device, dtype, pair) for pair in widths):
        return None
    return why_triton_fails(device, dtype)


def _forward(
    _former: Any,
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    updates: Mapping[str, LowRank] | None = None,
) -> Tensor:
    """`hidden_states` is [tokens, width], and the router's choices are [tokens, k]. `updates` are by their stack."""
    pairs = fan_out(top_k_index, experts.num_experts, copies=top_k_index.numel())
    rows = hidden_states.to(compute_dtype(experts, hidden_states))
    return run_experts(experts, rows, pairs, top_k_weights, updates or {}).to(hidden_states.dtype)


def compute_dtype(experts: Any, hidden: Tensor) -> torch.dtype:
    """The dtype to cast the operands to, since autocast does not reach a grouped matmul."""
    if experts.compute_dtype is not None:
        return experts.compute_dtype
    if not hidden.is_meta and torch.is_autocast_enabled(hidden.device.type):
        return torch.get_autocast_dtype(hidden.device.type)
    return hidden.dtype


def run_experts(experts: Any, rows: Tensor, pairs: FanOut, weights: Tensor, updates: Mapping[str, LowRank]) -> Tensor:
    """Return the weighted sum of each row's experts, [rows, width].

    `pairs` takes each row to its experts, and `weights` [rows, k] has the router's weight for each of its slots.
    """
    expert_ids = torch.arange(experts.num_experts, device=rows.device, dtype=torch.int32)
    ends = torch.searchsorted(pairs.keys, expert_ids, right=True, out_int32=True)
    pair_weights = weights.flatten().gather(0, pairs.slots)[:, None]

    def project(name: str, inputs: Tensor, bias_scale: Tensor | float = 1.0) -> Tensor:
        output = _multiply(experts, name, inputs, ends, updates.get(name))
        if not experts.has_bias:
            return output
        biases = held_here(getattr(experts, f"{name}_bias")).index_select(0, pairs.keys)
        return output + (biases * bias_scale).to(output.dtype)

    inputs = copy_rows(rows, pairs)
    if experts.has_gate:
        activations = apply_gate(experts, project("gate_up_proj", inputs)).to(rows.dtype)
    else:
        activations = experts.act_fn(project("up_proj", inputs)).to(rows.dtype)

    if getattr(experts, "has_post_expert_norm", False):
        outputs = apply_post_expert_norm(experts, project("down_proj", activations), pairs.keys) * pair_weights
    else:
        # Weighted before the last matmul, its output is not needed in backward, so it is neither kept nor recomputed.
        outputs = project("down_proj", (activations * pair_weights).to(rows.dtype), bias_scale=pair_weights)
    return sum_copies(outputs.to(rows.dtype), pairs)


def _multiply(experts: Any, name: str, inputs: Tensor, ends: Tensor, update: LowRank | None) -> Tensor:
    """Multiply by one of the stacks. An update is applied to the rows, so no merged stack or its gradient is made."""
    stack = getattr(experts, name)
    if isinstance(stack, QuantizedStack):
        output = stack(inputs, ends)
    else:
        matrices = held_here(stack).to(inputs.dtype)
        output = grouped_matmul(inputs, matrices if experts.is_transposed else matrices.mT, ends)
    if update is None:
        return output
    padding = -update.first.shape[2] % ALIGNMENT
    first = F.pad(update.first.to(inputs.dtype), (0, padding)).contiguous()
    second = F.pad(update.second.to(inputs.dtype), (0, 0, 0, padding)).contiguous()
    return output + grouped_matmul(grouped_matmul(inputs, first, ends) * update.scale, second, ends)
