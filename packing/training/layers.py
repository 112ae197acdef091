"""Recomputation and compilation, a layer at a time.

Both wrap a layer's `forward`, so FSDP's hooks stay outside: FSDP(compile(checkpoint(layer))).
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.utils.output_capturing import _active_collector

from packing.training.compiler import Compiler
from packing.training.selective import as_policy, contexts_for
from packing.training.settings import StepSettings

_WHOLE = "whole"  # the policy that keeps only a layer's input; None keeps everything


def layers_of(model: Any) -> list[nn.Module]:
    """The repeated blocks: each is gathered, recomputed and compiled as one."""
    return [each for each in layer_list(model) if next(each.parameters(), None) is not None]


def layer_list(model: Any) -> nn.ModuleList:
    lists = [each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList)]
    return max(lists, key=lambda each: sum(p.numel() for p in each.parameters()), default=nn.ModuleList())


def wrap_layers(model: Any, settings: StepSettings, compiler: Compiler | None) -> None:
    """Both apply only where there will be a backward pass."""
    recompute = settings.activation_checkpointing
    if not recompute and not compiler:
        return
    compiled = compiler.compile(_run, _run_in_pieces(compiler)) if compiler else _run
    for index, layer in enumerate(layer_list(model)):
        selective = recompute == "selective" and index >= settings.whole_layers
        policy = as_policy(settings.kept_products) if selective else _WHOLE if recompute else None
        if next(layer.parameters(), None) is not None:
            layer.forward = functools.partial(_forward, layer, compiled, policy)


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


def _run_in_pieces(compiler: Compiler) -> Callable[..., Any]:
    """For a layer with a graph break. Inside a compiled checkpoint, one break would leave the whole layer eager."""
    pieces = compiler.in_pieces(_layer_forward)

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
