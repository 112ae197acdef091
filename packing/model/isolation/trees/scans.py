"""Scans and short convolutions that follow a prefix tree, so that their module computes each token once.

The module runs on the tree's tokens as if they were one row. Meanwhile the functions through which it mixes them are
replaced, in its model's file, by those here. Each calls the original, which is a package's kernel or plain torch.

A convolution takes one call. A scan takes a depth of the tree at a time: in one call if its kernel takes boundaries, as
flash-linear-attention's gated delta rule does, and otherwise in a few calls on padded rows of like length. Mamba 2's
fused kernel cannot follow a tree, so its convolution and its scan are called one by one.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from packing.compat import transformers as internals
from packing.model.batch import Segments, on_device
from packing.model.isolation.trees.branches import branches_of, once_for_a_pass
from packing.model.isolation.trees.scan_plan import ScanCall, ScanPlan, ScanStage

_Function = Callable[..., Any]
# (the call, its inputs as [rows, width, ...], the initial states) -> (the output, the final states if they are needed)
_Scan = Callable[[ScanCall, list[Tensor], Tensor | None], tuple[Tensor, Tensor | None]]


def may_pass_state(module: nn.Module) -> bool:
    """Whether the module seems to mix tokens only through the functions here. Only its values can prove that."""
    names = {name for model_file in internals.model_files(module.modules()) for name in vars(model_file)}
    has_convolution = any(isinstance(inner, nn.Conv1d) for inner in module.modules())
    return has_convolution and internals.CONVOLUTION in names and internals.MAMBA1_SCAN not in names


@contextmanager
def following_the_tree(module: nn.Module, segments: Segments, varlen: bool) -> Iterator[None]:
    """Make the module's scans and convolutions follow the tree, within a `with` block.

    `varlen`: the module's kernels take boundaries.
    """
    replacements: dict[str, _Function] = {
        internals.CONVOLUTION: _convolve,
        internals.MAMBA2_SCAN: _scan_mamba2,
        internals.MAMBA2_FUSED: _decline,
        **dict.fromkeys(internals.DELTA_RULES, _scan_delta_rule),
    }
    originals = [
        (model_file, name, getattr(model_file, name))
        for model_file in internals.model_files(module.modules())
        for name in replacements
        if hasattr(model_file, name)
    ]
    tree = _Tree(segments, varlen)
    for model_file, name, original in originals:
        setattr(model_file, name, functools.partial(replacements[name], original, tree))
    try:
        yield
    finally:
        for model_file, name, original in originals:
            setattr(model_file, name, original)


@dataclass(frozen=True)
class _Tree:
    segments: Segments
    varlen: bool


def _decline(*_args: Any, **_kwargs: Any) -> None:
    """Answer as a fused kernel does that is not installed. The module then calls its convolution and its scan."""


def _convolve(convolve: _Function, tree: _Tree, states: Tensor, weight: Tensor, *args: Any, **options: Any) -> Tensor:
    """Convolve [1, channels, tokens] in one call, with the last tokens of its prefix put before each branch."""
    reach = (weight.shape[-1] - 1) * options.get("dilation", 1)
    sources, places = once_for_a_pass(tree.segments, _with_context, reach)
    with_zero = F.pad(states.transpose(1, 2), (0, 0, 0, 1))
    output = convolve(with_zero.index_select(1, sources).transpose(1, 2), weight, *args, **options)
    return output.transpose(1, 2).index_select(1, places).transpose(1, 2)


def _with_context(segments: Segments, reach: int) -> tuple[Tensor, Tensor]:
    """Lay each branch out behind `reach` earlier tokens. Return the token at each place, and each token's place.

    Before the beginning of a document stands the token after the pass's last, which is zero.
    """
    before_the_root = np.full(reach, sum(segments.lengths))
    sources = []
    places = []
    for number, branch in enumerate(branches_of(segments)):
        tokens = np.arange(branch.start, branch.stop)
        context = np.append(before_the_root, branch.prefix)[len(branch.prefix) :]
        sources += [context, tokens]
        places.append(tokens + (number + 1) * reach)
    device = segments.cu_seqlens.device
    return on_device(device, np.concatenate(sources), np.int64), on_device(device, np.concatenate(places), np.int64)


def _scan_delta_rule(
    kernel: _Function, tree: _Tree, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """Run the gated delta rule on [1, tokens, heads, ...]. Where `g` and `beta` are 0, the state stays as it is."""

    def scan(call: ScanCall, inputs: list[Tensor], initial: Tensor | None) -> tuple[Tensor, Tensor | None]:
        changes: dict[str, Any] = {"initial_state": initial, "output_final_state": call.continued is not None}
        if call.segments:
            changes["cu_seqlens"] = call.segments.cu_seqlens
            changes["cu_seqlens_cpu"] = call.segments.host_cu_seqlens  # or fla would read them from the device
        *vectors, decays, rates = inputs
        return kernel(*vectors, g=decays, beta=rates, **(options | changes))

    plan = ScanPlan.of(tree.segments, varlen=tree.varlen)
    return _scan_tree(scan, plan, vectors=[query, key, value], gates=[g, beta]), None


def _scan_mamba2(
    kernel: _Function,
    tree: _Tree,
    states: Tensor,
    dt: Tensor,
    rates: Tensor,
    writes: Tensor,
    reads: Tensor,
    *,
    chunk_size: int,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    return_final_states: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, None]:
    """Run Mamba 2's scan on [1, tokens, heads, ...]. `rates`, `writes` and `reads` are the paper's A, B and C.

    A token whose time step is 0 leaves the state alone. The kernel's own bias and limits would not let it be 0, so the
    steps are worked out here.
    """
    steps = dt.float() if dt_bias is None else dt.float() + dt_bias.float()
    if dt_softplus:
        steps = F.softplus(steps)
    steps = steps.clamp(*dt_limit)

    def scan(call: ScanCall, inputs: list[Tensor], initial: Tensor | None) -> tuple[Tensor, Tensor | None]:
        call_states, call_writes, call_reads, call_steps = inputs
        changes = {"chunk_size": chunk_size, "initial_states": initial, "return_final_states": True}
        return kernel(call_states, call_steps, rates, call_writes, call_reads, **(options | changes))

    output = _scan_tree(scan, ScanPlan.of(tree.segments, chunk_size), vectors=[states, writes, reads], gates=[steps])
    return (output, None) if return_final_states else output


def _scan_tree(scan: _Scan, plan: ScanPlan, vectors: list[Tensor], gates: list[Tensor]) -> Tensor:
    """Scan inputs of [1, tokens, ...] by the plan. `scan` gets the vectors, then the gates, which are 0 in padding."""
    run_stage = functools.partial(_run_stage, scan, len(vectors), len(gates))
    outputs = []
    final_states: list[Tensor | None] = []  # for each call so far
    for stage in plan.stages:
        # A checkpoint around the layer can drop only those tensors that are the inner checkpoint's own arguments.
        tensors = (*vectors, *gates, *final_states)
        if stage is plan.stages[-1] or not torch.is_grad_enabled():
            output, new_states = run_stage(stage, *tensors)
        else:
            output, new_states = checkpoint(run_stage, stage, *tensors, use_reentrant=False, preserve_rng_state=False)
        outputs.append(output)
        final_states += new_states
    return _concatenate(outputs).index_select(0, plan.order)[None]


def _run_stage(
    scan: _Scan, vector_count: int, gate_count: int, stage: ScanStage, *tensors: Any
) -> tuple[Tensor, list[Tensor | None]]:
    """Return the outputs at the stage's chosen places, and the states that each of its calls hands on.

    `tensors` are the vectors, the gates, and the states that the earlier calls have handed on.
    """
    input_count = vector_count + gate_count
    gathered = [tensor.squeeze(0).index_select(0, stage.sources) for tensor in tensors[:input_count]]
    for number in range(vector_count, input_count):
        gate = gathered[number]
        gathered[number] = torch.where(stage.is_real.view(-1, *[1] * (gate.ndim - 1)), gate, 0)
    sizes = [rows * width for rows, width in (call.shape for call in stage.calls)]
    parts_by_input = [tensor.split(sizes) for tensor in gathered]

    final_states = list(tensors[input_count:])
    outputs = []
    for call, *parts in zip(stage.calls, *parts_by_input, strict=True):
        initial = None
        if call.parents is not None:
            initial = _concatenate([final_states[number] for number in call.parent_calls]).index_select(0, call.parents)
        output, final = scan(call, [part.unflatten(0, call.shape) for part in parts], initial)
        outputs.append(output.flatten(0, 1))
        final_states.append(None if final is None or call.continued is None else final.index_select(0, call.continued))
    return _concatenate(outputs).index_select(0, stage.chosen), final_states[-len(stage.calls) :]


def _concatenate(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the first dimension. A single tensor is not copied."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
