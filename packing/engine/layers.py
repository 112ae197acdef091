"""Recomputation and compilation, a layer at a time.

Both wrap a layer's `forward`, so FSDP's hooks stay outside: FSDP(compile(checkpoint(layer))).
"""

import collections
import functools
import itertools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from transformers.utils.output_capturing import _active_collector

from packing.engine.compiler import Compiler
from packing.engine.settings import StepSettings
from packing.model.isolation.regroup import regrouped
from packing.model.structure import layer_list
from packing.model.weights.towers import vision_modules

_WHOLE = "whole"  # the policy that keeps only a layer's input; None keeps everything
_ATTENTION = ("packing", "flash_attn", "flash_attn_3")  # the namespaces of its operators
_RIGHT_OPERAND = {"mm": 1, "addmm": 2, "_grouped_mm": 1, "grouped_mm_fallback": 1, "_scaled_mm": 1}
_NARROW = 16
Kept = tuple[int, ...] | None  # products by their order in the layer; None: every second


def wrap_layers(model: Any, settings: StepSettings, compiler: Compiler | None) -> None:
    """Both apply only where there will be a backward pass."""
    recompute = settings.activation_checkpointing
    if any(each.whole for each in regrouped(model).values()):  # each group would have a shape of its own
        compiler = None
    if not recompute and not compiler:
        return
    for block in _tower_layers(model) if recompute else ():
        block.forward = functools.partial(_recomputed, block)
    compiled = compiler.compile(_run, _run_in_pieces(compiler.in_pieces(_layer_forward))) if compiler else _run
    around_groups = _run_in_pieces(compiler.compile(_layer_forward, in_one_graph=False)) if compiler else _run
    for index, layer in enumerate(layer_list(model)):
        selective = recompute == "selective" and index >= settings.whole_layers
        policy = as_policy(settings.kept_products) if selective else _WHOLE if recompute else None
        if next(layer.parameters(), None) is not None:
            layer.forward = functools.partial(_forward, layer, around_groups if regrouped(layer) else compiled, policy)


def _tower_layers(model: Any) -> list[nn.Module]:
    """Those that train. They are recomputed whole, and are not compiled: their shapes follow the images."""
    towers = vision_modules(model, "vision_tower").values()
    lists = [each for tower in towers for each in tower.modules() if isinstance(each, nn.ModuleList)]
    return [layer for each in lists for layer in each if any(own.requires_grad for own in layer.parameters())]


def _recomputed(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(_layer_forward, layer, args, kwargs, use_reentrant=False)


def _forward(layer: nn.Module, run: Callable[..., Any], policy: str | None, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return type(layer).forward(layer, *args, **kwargs)
    if args and not args[0].requires_grad:  # under LoRA, the first layer would have a graph of its own
        args = (args[0].detach().requires_grad_(), *args[1:])
    collector = _active_collector.get() or {}
    output, captured = run(layer, policy, tuple(collector), args, kwargs)
    for key, values in zip(collector, captured, strict=True):
        collector[key] += values
    return output


def _run(layer: nn.Module, policy: str | None, *inputs: Any) -> Any:
    if policy is None:
        return _capturing(layer, *inputs)
    selective: Any = {} if policy == _WHOLE else {"context_fn": contexts_for(policy)}
    return checkpoint(_capturing, layer, *inputs, use_reentrant=False, **selective)


def _run_in_pieces(pieces: Callable[..., Any]) -> Callable[..., Any]:
    """For a layer with a graph break. Inside a compiled checkpoint, one break would leave the whole layer eager."""

    def run(layer: nn.Module, policy: str | None, keys: tuple[str, ...], args: Any, kwargs: Any) -> Any:
        if policy is None:
            return _capturing(layer, keys, args, kwargs, pieces)
        return checkpoint(_capturing, layer, keys, args, kwargs, pieces, use_reentrant=False)

    return run


def _layer_forward(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def _capturing(
    layer: nn.Module, keys: tuple[str, ...], args: Any, kwargs: Any, forward: Callable[..., Any] = _layer_forward
) -> tuple[Any, list[list[Tensor]]]:
    """transformers' hooks append a router's logits to a list of the whole model's. Here they become outputs."""
    captured: dict[str, list[Tensor]] = {key: [] for key in keys}
    token = _active_collector.set(captured)
    try:
        return forward(layer, args, kwargs), list(captured.values())
    finally:
        _active_collector.reset(token)


def product_shape(operator: Any, args: Any) -> tuple[int, int] | None:
    """The inner and the output width, if the operator is a matrix product."""
    place = _RIGHT_OPERAND.get(getattr(operator, "_opname", ""))
    return None if place is None else args[place].shape[-2:]


def is_numbered(inner: int, width: int) -> bool:
    """Whether keeping a product is a choice. An adapter's or a router's is next to free, to keep or to repeat."""
    return inner < _NARROW * width and width < _NARROW * inner


def _chooser(kept: Kept) -> Callable[[Any, Any], bool]:
    """Says of each operator of one pass through a layer whether its output is kept."""
    numbers = itertools.count()

    def keeps(operator: Any, args: Any) -> bool:
        shape = product_shape(operator, args)
        if shape is None:
            return getattr(operator, "namespace", "") in _ATTENTION
        if not is_numbered(*shape):
            return shape[1] < shape[0]
        number = next(numbers)
        return number % 2 == 0 if kept is None else number in kept

    return keeps


def as_policy(kept: Kept) -> str:
    """As text, since the compiler would take numbers for sizes that may vary."""
    return json.dumps(kept)


def contexts_for(policy: str) -> Callable[[], Any]:
    """A `context_fn` for `torch.utils.checkpoint`. Ask for it in the code that is traced: it is called later."""
    return functools.partial(_compiled_contexts if torch.compiler.is_compiling() else _eager_contexts, policy)


def _eager_contexts(text: str) -> Any:
    outputs: collections.deque[Any] = collections.deque()
    return _Keeping(json.loads(text), outputs), _Reusing(json.loads(text), outputs)


def _compiled_contexts(text: str) -> Any:
    kept = json.loads(text)
    keeps = {False: _chooser(kept), True: _chooser(kept)}

    def policy(context: Any, operator: Any, *args: Any, **_: Any) -> CheckpointPolicy:
        saved = keeps[context.is_recompute](operator, args)
        return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy, allow_cache_entry_mutation=True)  # the graph has none


class _Keeping(TorchDispatchMode):
    """torch's own eager modes raise if a model changes a kept product in place, as by adding a bias."""

    def __init__(self, kept: Kept, outputs: collections.deque[Any]) -> None:
        super().__init__()
        self.keeps, self.outputs = _chooser(kept), outputs

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = operator(*args, **kwargs or {})
        if self.keeps(operator, args):
            with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
                alias = tree_map(torch.Tensor.detach, output)  # which shares its count of changes
            self.outputs.append((alias, _changes(alias)))
        return output


class _Reusing(_Keeping):
    """Such a product is simply computed again."""

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.keeps(operator, args):
            output, changes = self.outputs.popleft()
            if changes == _changes(output):
                return output
        return operator(*args, **kwargs or {})


def _changes(output: Any) -> list[int]:
    return [each._version for each in tree_leaves(output)]
