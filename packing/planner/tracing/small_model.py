"""A copy of the model in which only the first layer, the last, and one of each kind between them run."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from packing.compat.torch_tracing import without_input_checks
from packing.compat.transformers import has_attention_name
from packing.engine.settings import EngineSettings
from packing.model.attention.backends import Backend
from packing.model.isolation.probe import ProbeFindings, probe
from packing.model.isolation.regroup import regrouped, state_passing_candidates
from packing.model.isolation.search import install_isolation
from packing.model.packed import PackedModel
from packing.model.structure import layer_list

StandIns = tuple[int, ...]  # for each layer, the index of the layer that runs in its place


@dataclass(frozen=True)
class SmallModel:
    packed: PackedModel  # on the meta device, with packed attention
    findings: ProbeFindings


def choose_stand_ins(model: Any, whole_layers: int = 0, gathered_layers: int = 0) -> StandIns:
    """Let the first layer of each kind stand in for the others. See `EngineSettings` for the two counts.

    FSDP prefetches a layer's neighbours, so their weights are part of its kind.
    """
    layers = layer_list(model)
    depth = len(layers)
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or [None] * depth
    weights = [
        (index >= depth - gathered_layers, *((weight.shape, weight.requires_grad) for weight in layer.parameters()))
        for index, layer in enumerate(layers)
    ]
    stand_ins = list(range(depth))
    first_of_kind: dict[Any, int] = {}
    for index in range(1, depth - 1):
        kind = (layer_types[index], index < whole_layers, *weights[index - 1 : index + 2])
        stand_ins[index] = first_of_kind.setdefault(kind, index)
    return tuple(stand_ins)


def make_small_model(
    model: Any, settings: EngineSettings, dtype: torch.dtype, stand_ins: StandIns, dropout: bool = True
) -> SmallModel:
    """Copy a model on the meta device without the layers that have a stand-in, and make the copy safe for packs."""
    skipped = {
        id(layer): _SkippedLayer(layer) for index, layer in enumerate(layer_list(model)) if stand_ins[index] != index
    }
    packed = PackedModel(copy_model(model, lambda tensor: tensor.detach().clone(), replacements=skipped))
    if not dropout:
        packed.switch_off_dropout()
    # The meta device has no autocast, so the probe needs one dtype throughout. The buffers get their own back.
    buffer_dtypes = [(buffer, buffer.dtype) for buffer in packed.buffers()]
    for tensor in (*packed.parameters(), *packed.buffers()):
        if tensor.is_floating_point():
            tensor.data = tensor.data.bfloat16()

    def imitate_output(_layer: nn.Module, _args: Any, output: Any) -> None:
        for layer in skipped.values():
            layer.extra_outputs = len(output) - 1 if isinstance(output, tuple) else None

    forward_tokens = settings.forward_tokens if isinstance(settings.forward_tokens, int) else 0
    with without_input_checks(), layer_list(packed.model)[0].register_forward_hook(imitate_output):
        findings = probe(packed, settings.seq_len, dtype, forward_tokens)
    for buffer, buffer_dtype in buffer_dtypes:
        buffer.data = buffer.data.to(buffer_dtype)
    # Every back end gives the same shapes, and the meter knows which one to cost.
    install_isolation(packed.model, findings, Backend("flash4", {}))
    regroupings = regrouped(packed.model)
    for module in state_passing_candidates(packed.model):  # a run's check could only refuse them by their values
        regroupings[module].passes_state = True
    return SmallModel(packed.train(), findings)


def copy_model(model: Any, convert: Callable[[Tensor], Tensor], replacements: dict[int, Any] | None = None) -> Any:
    """Copy a model with each tensor converted. `replacements` has modules to use in place of others, by their `id`.

    The configs are shared, so that compiled graphs serve every copy.
    """
    memo: dict[int, Any] = dict(replacements or {})
    pending = [model]
    while pending:
        module = pending.pop()
        pending += [child for child in module.children() if id(child) not in memo]
        for value in (*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values()):
            if isinstance(value, nn.Parameter):
                memo.setdefault(id(value), nn.Parameter(convert(value), value.requires_grad))
            elif isinstance(value, Tensor):
                memo.setdefault(id(value), convert(value))
            elif has_attention_name(value):
                memo.setdefault(id(value), value)
    return copy.deepcopy(model, memo)


class _SkippedLayer(nn.Module):
    """Returns its input. It has no weights, but keeps the layer's other attributes, which the model may read."""

    extra_outputs: int | None = None  # if the real layers return a tuple: how many values follow the hidden states

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        for name, value in vars(layer).items():
            vars(self).setdefault(name, value)

    def forward(self, hidden_states: Tensor, *_args: Any, **_kwargs: Any) -> Any:
        if self.extra_outputs is None:
            return hidden_states
        return (hidden_states, *[None] * self.extra_outputs)
