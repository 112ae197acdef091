"""Activation checkpointing and compilation, a layer at a time.

Both wrap a layer's `forward`, so FSDP's hooks stay outside: FSDP(compile(checkpoint(layer))).
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from packing.compat import transformers_layers
from packing.engine.layers.compiler import Compiler
from packing.engine.layers.offload import Offloader
from packing.engine.layers.selective import ONLY_SIZES, as_policy, contexts_for
from packing.engine.layers.slicing import slice_mlps
from packing.engine.settings import EngineSettings
from packing.model.isolation.regroup import on_whole_paths, regrouped
from packing.model.structure import layer_list, layers_of
from packing.model.weights.towers import vision_modules

# A layer's policy is None to save all activations, this to save only its input, or a selective one.
_RECOMPUTE_WHOLE = "whole"

# (layer, policy, the names of the outputs to collect, args, kwargs) -> (the layer's output, the collected outputs)
Runner = Callable[..., tuple[Any, list[list[Tensor]]]]


def wrap_layers(
    model: Any, settings: EngineSettings, compiler: Compiler | None, sharing: bool, offloader: Offloader | None = None
) -> None:
    """Replace each layer's `forward`. A pass with no gradient still runs the plain one."""
    if any(regrouping.whole for regrouping in regrouped(model).values()):
        compiler = None  # the whole decoder runs on groups of documents, and each group has a shape of its own
    if not settings.activation_checkpointing and not compiler:
        return
    transformers_layers.load_output_collector()
    if settings.activation_checkpointing:
        for layer in _trained_tower_layers(model):
            layer.forward = functools.partial(_recompute_whole, layer)
    if offloader:
        _wrap_for_offloading(layers_of(model), settings, compiler, offloader)
        return

    run_plain_layer: Runner = _run_layer
    run_regrouped_layer: Runner = _run_layer
    if compiler:
        after_graph_break = _runner_in_pieces(compiler.in_pieces(_class_forward))
        run_plain_layer = compiler.compile(_run_layer, after_graph_break)
        run_regrouped_layer = _runner_in_pieces(compiler.compile(_class_forward, in_one_graph=False))
    for index, layer in enumerate(layer_list(model)):
        if next(layer.parameters(), None) is None:
            continue  # the planner's placeholder for a layer that it skips
        run = run_regrouped_layer if regrouped(layer) else run_plain_layer
        policy = _policy_of(index, settings)
        if policy and sharing and on_whole_paths(layer):
            policy = _RECOMPUTE_WHOLE  # a selective one would save the matmuls of every path
        if policy == _RECOMPUTE_WHOLE and settings.expert_parallel > 1:
            policy = ONLY_SIZES
        layer.forward = functools.partial(_wrapped_forward, layer, run, policy)


def _wrap_for_offloading(
    layers: list[nn.Module], settings: EngineSettings, compiler: Compiler | None, offloader: Offloader
) -> None:
    """Recompute each layer from an input that waits on the host. It is compiled in pieces, around its sliced MLP."""
    slice_mlps(layers, settings, compiler)
    forward = compiler.compile(_class_forward, in_one_graph=False) if compiler else _class_forward

    def on_input(hidden: Tensor, layer: nn.Module, names: tuple[str, ...], others: Any, kwargs: Any) -> Any:
        return _collecting_outputs(layer, names, (hidden, *others), kwargs, forward)

    def run(layer: nn.Module, _policy: str | None, names: tuple[str, ...], args: Any, kwargs: Any) -> Any:
        if not args:  # the model passes the hidden states by keyword
            return checkpoint(_collecting_outputs, layer, names, args, kwargs, forward, use_reentrant=False)
        with offloader.saving_to_host():  # a checkpoint saves only those tensors that are arguments by themselves
            return checkpoint(on_input, args[0].contiguous(), layer, names, args[1:], kwargs, use_reentrant=False)

    for layer in layers:
        layer.forward = functools.partial(_offloaded_forward, layer, run)


def _offloaded_forward(layer: nn.Module, run: Runner, *args: Any, **kwargs: Any) -> Any:
    if args and torch.is_grad_enabled() and not args[0].requires_grad:
        # `_wrapped_forward` would make it a leaf, which autograd keeps on the GPU, and its gradient too.
        args = (args[0] + args[0].new_zeros((), requires_grad=True), *args[1:])
    return _wrapped_forward(layer, run, _RECOMPUTE_WHOLE, *args, **kwargs)


def _policy_of(layer_index: int, settings: EngineSettings) -> str | None:
    if not settings.activation_checkpointing:
        return None
    if settings.activation_checkpointing == "selective" and layer_index >= settings.whole_layers:
        return as_policy(settings.kept_products)
    return _RECOMPUTE_WHOLE


def _trained_tower_layers(model: Any) -> list[nn.Module]:
    """A vision tower's layers are recomputed whole. They are not compiled, since their shapes follow the images."""
    layers = []
    for tower in vision_modules(model, "vision_tower").values():
        for module in tower.modules():
            if isinstance(module, nn.ModuleList):
                layers += [layer for layer in module if any(weight.requires_grad for weight in layer.parameters())]
    return layers


def _class_forward(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the `forward` of the layer's class, and not the wrapper that is set on the layer."""
    return type(layer).forward(layer, *args, **kwargs)


def _recompute_whole(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(_class_forward, layer, args, kwargs, use_reentrant=False)


def _wrapped_forward(layer: nn.Module, run: Runner, policy: str | None, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return _class_forward(layer, args, kwargs)
    if args and not args[0].requires_grad:
        # Under LoRA, the first layer's input needs no gradient. That would give it a graph of its own.
        args = (args[0].detach().requires_grad_(), *args[1:])
    model_outputs = transformers_layers.output_collector.get() or {}
    output, collected = run(layer, policy, tuple(model_outputs), args, kwargs)
    for name, values in zip(model_outputs, collected, strict=True):
        model_outputs[name] += values
    return output


def _run_layer(layer: nn.Module, policy: str | None, names: tuple[str, ...], args: Any, kwargs: Any) -> Any:
    """The `Runner` that is compiled as one graph, with its checkpoint inside."""
    if policy is None:
        return _collecting_outputs(layer, names, args, kwargs)
    if policy == _RECOMPUTE_WHOLE:
        return checkpoint(_collecting_outputs, layer, names, args, kwargs, use_reentrant=False)
    contexts = contexts_for(policy)
    return checkpoint(_collecting_outputs, layer, names, args, kwargs, use_reentrant=False, context_fn=contexts)


def _runner_in_pieces(compiled_forward: Callable[..., Any]) -> Runner:
    """Make the `Runner` for a layer that has a graph break.

    Its checkpoint is outside the compiled code, and is never selective. Inside, one break would leave all of it eager.
    """

    def run(layer: nn.Module, policy: str | None, names: tuple[str, ...], args: Any, kwargs: Any) -> Any:
        if policy is None:
            return _collecting_outputs(layer, names, args, kwargs, compiled_forward)
        return checkpoint(_collecting_outputs, layer, names, args, kwargs, compiled_forward, use_reentrant=False)

    return run


def _collecting_outputs(
    layer: nn.Module, names: tuple[str, ...], args: Any, kwargs: Any, forward: Callable[..., Any] = _class_forward
) -> tuple[Any, list[list[Tensor]]]:
    """Run the layer, and return with its output what transformers' hooks have collected, such as a router's logits.

    The hooks would append to a list of the whole model's, which neither a checkpoint nor a compiled graph can follow.
    """
    collected: dict[str, list[Tensor]] = {name: [] for name in names}
    token = transformers_layers.output_collector.set(collected)
    try:
        return forward(layer, args, kwargs), list(collected.values())
    finally:
        transformers_layers.output_collector.reset(token)
