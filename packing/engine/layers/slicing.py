"""Which of a layer's modules run on a slice of the tokens at a time, and in which slices.

An MLP's activations are most of a layer's. Of a mixture, the experts are sliced and the router is not, so its auxiliary
loss is the same. Norms that are not compiled run in slices too.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from packing.compat.weights import is_stacked_experts
from packing.engine.layers.compiler import Compiler
from packing.engine.layers.sliced_call import NotByToken, call_in_slices, tensors_among
from packing.engine.settings import EngineSettings
from packing.model.isolation.regroup import regrouped
from packing.model.weights.experts.forward import experts_of
from packing.model.weights.matmuls import FLOAT8_ALIGNMENT
from packing.model.weights.subclassing import replace_forward

SLICES = 8  # of the largest pass. A dense MLP's backward then takes less memory than attention's.
_LEAST_SLICE_TOKENS = 4  # so that no slice is a single token, which would compile a graph of its own
_MLP_CLASS = re.compile("MLP|FeedForward|FFN", re.IGNORECASE)
_NORM_CLASS = re.compile("(RMS|Layer)Norm$")

_Method = Callable[..., Any]


@dataclass(frozen=True)
class _Slicing:
    """How one module runs in slices. It is set on the module as `packing_slicing`."""

    most_tokens: int  # in a slice
    multiple: int  # each slice begins at a multiple of this
    call: Callable[..., Any]  # `_call`, perhaps compiled

    def bounds(self, tokens: int) -> list[slice]:
        """Divide the tokens evenly."""
        count = math.ceil(tokens / self.most_tokens)
        starts = sorted({tokens * number // count // self.multiple * self.multiple for number in range(count)})
        return list(map(slice, starts, [*starts[1:], tokens]))


def slice_mlps(layers: list[nn.Module], settings: EngineSettings, compiler: Compiler | None) -> None:
    """Make the MLPs, experts and norms of these layers run in slices. The model must have passed its checks."""
    most_tokens = max(math.ceil(settings.most_rank_tokens / SLICES), _LEAST_SLICE_TOKENS)
    multiple = FLOAT8_ALIGNMENT if settings.float8 else 1
    dense = _Slicing(most_tokens, multiple, compiler.compile(_call, in_one_graph=False) if compiler else _call)
    eager = _Slicing(most_tokens, multiple, _call)
    module: Any
    for layer in dict.fromkeys(layers):
        for module in _sliceable_modules(layer):
            has_experts = bool(experts_of(module))
            if has_experts and settings.expert_parallel > 1:
                continue  # each call is a collective, and the ranks would make different numbers of them
            if not hasattr(module, "packing_slicing"):
                replace_forward(module, _norm_forward if _is_norm(module) else _forward_in_slices)
            module.packing_slicing = eager if has_experts or _is_norm(module) else dense


def _sliceable_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost MLPs, stacks of experts and norms.

    Such a module is given no boundaries. So if it mixed tokens, the isolation check would have regrouped or refused it.
    """
    if getattr(module, "packing_regrouping", None):
        return
    inner = module.get_base_layer() if hasattr(module, "get_base_layer") else module  # type: ignore[operator]
    if is_stacked_experts(inner) or _is_dense_mlp(module) or _is_norm(module):
        yield module
        return
    for child in module.children():
        yield from _sliceable_modules(child)


def _is_dense_mlp(module: nn.Module) -> bool:
    """Some families give a whole mixture, or a layer with attention, such a name too."""
    if not _MLP_CLASS.search(type(module).__name__) or regrouped(module) or experts_of(module):
        return False
    return not any(isinstance(part, nn.ModuleList) or hasattr(part, "packing_setting") for part in module.modules())


def _is_norm(module: nn.Module) -> bool:
    """One with a weight for each head is left out, since heads and tokens could not be told apart."""
    return bool(_NORM_CLASS.search(type(module).__name__)) and all(weight.ndim == 1 for weight in module.parameters())


def _call(former: _Method, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return former(module, *args, **kwargs)


def _norm_forward(former: _Method, norm: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a norm in slices, where no compiler fuses away its float32 copies of the whole input."""
    if torch.compiler.is_compiling():
        return former(norm, *args, **kwargs)
    return _forward_in_slices(former, norm, *args, **kwargs)


@torch.compiler.disable  # in one graph, the compiler would keep all slices at once
def _forward_in_slices(former: _Method, module: Any, *args: Any, **kwargs: Any) -> Any:
    inputs = tensors_among(args, kwargs)
    is_training = torch.is_grad_enabled()
    if not _has_rows_of_tokens(module, inputs) or (is_training and not inputs[0].requires_grad):
        return former(module, *args, **kwargs)
    slicing: _Slicing = module.packing_slicing
    sizes = inputs[0].shape[:-1]
    tokens = max(sizes)
    function = functools.partial(slicing.call if is_training else _call, former, module)
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    try:
        return call_in_slices(
            function, args, kwargs, weights=weights, dim=sizes.index(tokens), slices=slicing.bounds(tokens)
        )
    except NotByToken:
        return former(module, *args, **kwargs)


def _has_rows_of_tokens(module: nn.Module, inputs: list[Tensor]) -> bool:
    """Whether the inputs differ only in their last dimension, their width."""
    if not inputs or inputs[0].ndim < 2 or not inputs[0].numel():
        return False
    if len(inputs) == 1 and experts_of(module):
        return False  # with no routing beside them, the rows are laid out by expert, as Llama 4's are
    return all(tensor.shape[:-1] == inputs[0].shape[:-1] for tensor in inputs)
