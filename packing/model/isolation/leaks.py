"""Finding the modules that leak between documents, by their values.

Each module runs a second time on the same inputs, so no rounding builds up from layer to layer.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from packing.compat.pytree import tree_leaves
from packing.model.attention.varlen import BoundaryCarrier
from packing.model.batch import Batch, make_batch
from packing.model.devices import autocast
from packing.model.failures import is_machine_failure
from packing.model.isolation.groups import last_tokens, token_dim
from packing.model.isolation.regroup import carrying, regrouped
from packing.model.packed import PackedModel
from packing.model.structure import base_of, path_to_layers
from packing.model.weights.experts.forward import experts_of

_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}  # over the norm of a module's output


def find_leaks(packed: PackedModel, carrier: BoundaryCarrier, batch: Batch, dtype: torch.dtype) -> list[nn.Module]:
    """Return the innermost modules that give the pack's last document another output than they give it alone."""
    model = base_of(packed.model)
    finder = _LeakFinder(carrier, batch, dtype)
    around_layers = path_to_layers(model)
    with ExitStack() as hooks:
        for module in model.modules():
            # A module around the layers cannot run again, as each layer's weights are gathered only while it runs.
            # In a module with experts, rounding may send a token to another one.
            if module in around_layers or type(module) is nn.Linear or experts_of(module):
                continue
            hooks.enter_context(module.register_forward_pre_hook(finder.keep_inputs, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(finder.compare_output, prepend=True))
        _run_pass(packed, batch, dtype)
    return list(dict.fromkeys(finder.leaks))


class _LeakFinder:
    """The hooks that run each module again, on the last document of the pack alone.

    They act only while the carrier holds the pack's boundaries: not in a second run, nor inside a regrouped module.
    """

    def __init__(self, carrier: BoundaryCarrier, batch: Batch, dtype: torch.dtype) -> None:
        self.carrier = carrier
        self.dtype = dtype
        self.pack_segments = batch.segments
        self.tokens = batch.input_ids.shape[1]
        self.last_length = batch.segments.lengths[-1]
        ids = np.zeros(self.last_length)
        self.last_alone = make_batch(ids, ids, np.array([self.last_length]), batch.input_ids.device).segments
        self.inputs: dict[nn.Module, Any] = {}
        self.leaks: list[nn.Module] = []

    def keep_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Copy the last document's inputs before the module runs, since it may change them in place."""
        if self.carrier.segments is self.pack_segments and _token_tensors((args, kwargs), self.tokens):
            self.inputs[module] = last_tokens((args, kwargs), self.tokens, self.last_length)

    def compare_output(self, module: nn.Module, _args: Any, output: Any) -> None:
        """Compare the first of the module's outputs that runs over the tokens."""
        if self.carrier.segments is not self.pack_segments or module not in self.inputs:
            return
        args, kwargs = self.inputs.pop(module)
        kwargs.pop("packing_segments", None)
        with carrying(self.carrier, self.last_alone):
            outputs_alone = _token_tensors(_try_forward(module, args, kwargs), self.last_length)
        outputs_in_pack = _token_tensors(output, self.tokens)
        if not outputs_in_pack or not outputs_alone:
            return
        whole = outputs_in_pack[0]
        expected = outputs_alone[0]
        actual = whole.narrow(token_dim(whole, self.tokens) or 0, self.tokens - self.last_length, self.last_length)
        if actual.shape == expected.shape and _differs(actual, expected, self.dtype):
            self.leaks.append(module)
            actual.copy_(expected)  # so that the modules around it are not blamed too


def find_unchanged(
    packed: PackedModel, candidates: list[nn.Module], batch: Batch, dtype: torch.dtype, **changes: Any
) -> list[nn.Module]:
    """Return those regrouped modules that give the same output with these changes to their `Regrouping`."""
    regroupings = regrouped(packed)
    unchanged = []

    def compare_with_changed(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        with _regrouped_as(module, replace(regroupings[module], **changes)):
            changed_output = tree_leaves(_try_forward(module, args, kwargs))[0]
        if changed_output is not None and not _differs(changed_output, tree_leaves(output)[0], dtype):
            unchanged.append(module)

    with ExitStack() as hooks:
        for module in candidates:
            hooks.enter_context(module.register_forward_hook(compare_with_changed, with_kwargs=True))
        _run_pass(packed, batch, dtype)
    return unchanged


@contextmanager
def _regrouped_as(module: Any, regrouping: Any) -> Iterator[None]:
    before = module.packing_regrouping
    module.packing_regrouping = regrouping
    try:
        yield
    finally:
        module.packing_regrouping = before


def _run_pass(packed: PackedModel, batch: Batch, dtype: torch.dtype) -> None:
    packed.eval()
    with torch.no_grad(), autocast(batch.input_ids.device, dtype):
        packed(batch)


def _try_forward(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Run the module without its hooks. Return None if it raises: the isolation check has the last word."""
    try:
        return type(module).forward(module, *args, **kwargs)
    except Exception as error:  # a model may raise anything
        if is_machine_failure(error):
            raise
        return None


def _token_tensors(values: Any, tokens: int) -> list[Tensor]:
    """Return the tensors among nested values that have a dimension over the tokens."""
    return [leaf for leaf in tree_leaves(values) if token_dim(leaf, tokens) is not None]


def _differs(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two outputs differ by more than rounding. NaN does."""
    if not actual.is_complex():  # a rotary embedding may be
        actual = actual.float()
    if not expected.is_complex():
        expected = expected.float()
    return not (actual - expected).norm() <= _TOLERANCE[dtype] * expected.norm()
