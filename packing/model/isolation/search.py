"""The ways to keep a model's documents apart, and the search for the cheapest that passes the isolation check.

From the cheapest on:

1. Varlen attention. The other modules that mix tokens give the boundaries to their own kernels, where those take them.
2. Those modules run on groups of documents. More are added as long as the check fails and a leak can be found.
3. The whole decoder runs on groups of documents of like length.
4. The whole decoder runs on groups of documents of equal length, with no padding.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from packing.compat.transformers import can_set_attention, supports_sdpa
from packing.core.errors import PackingError, brief
from packing.model.agreement import first_reason, gather_from_ranks
from packing.model.attention.backends import WIDEST_HEAD, Backend, choose_backend
from packing.model.attention.varlen import VARLEN_ATTENTION, LayerSetting, NotVarlen
from packing.model.failures import is_machine_failure, recover_from_failed_pass
from packing.model.isolation.check import IsolationCheck, IsolationRefused, IsolationResult, UnfitModel
from packing.model.isolation.leaks import find_leaks, find_unchanged
from packing.model.isolation.probe import ProbeFindings
from packing.model.isolation.regroup import (
    Regrouping,
    always_use_weights,
    carry_segments,
    regroup,
    regrouped,
    stop_regrouping,
    takes_keywords,
)
from packing.model.structure import attention_of, is_multimodal, layer_list, set_attention
from packing.model.weights.subclassing import replace_forward


def install_isolation(model: PreTrainedModel, findings: ProbeFindings, backend: Backend) -> None:
    """Change the model in the way that the probe alone suggests. Nothing is checked."""
    if findings.opaque:
        _regroup_whole_decoder(model, findings)
        return
    needs_carrier = (
        findings.mixers or not findings.by_keyword or is_multimodal(model.config) or hasattr(model, "packing_carrier")
    )
    carrier = carry_segments(model) if needs_carrier else None
    module: Any
    for module, window in findings.windows.items():
        backend_name = backend.name
        if backend.for_wide_heads and findings.needs[module].head_size > WIDEST_HEAD:
            backend_name = backend.for_wide_heads
        module.packing_setting = LayerSetting(backend_name, window, carrier)
    set_attention(model, VARLEN_ATTENTION)
    _regroup_modules(model, findings, findings.mixers)


def _regroup_modules(model: PreTrainedModel, findings: ProbeFindings, modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if _is_dynamic_rope(module):
            replace_forward(module, _rope_from_a_fresh_start)
        attention_inside = [inner for inner in module.modules() if inner in findings.needs]
        regrouping = Regrouping(
            carrier=carry_segments(model),
            attention=transformers_attention(model, findings),
            masks=findings.masks.get(module, {}) if attention_inside else {},
            limit=findings.limit if hasattr(module, "rope_type") else math.inf,
            attends=bool(attention_inside),
        )
        regroup(module, regrouping)
        findings.drop_from_varlen(attention_inside)


def _regroup_whole_decoder(model: PreTrainedModel, findings: ProbeFindings) -> None:
    stop_regrouping(model)
    if findings.limit < math.inf:
        for module in model.modules():
            if _is_dynamic_rope(module):
                replace_forward(module, _rope_from_a_fresh_start)
    findings.windows = {}
    attention = transformers_attention(model, findings)
    set_attention(model, attention)
    regrouping = Regrouping(carry_segments(model), attention, limit=findings.limit, attends=True, whole=True)
    regroup(findings.decoder, regrouping)


def _is_dynamic_rope(module: nn.Module) -> bool:
    return "dynamic" in str(getattr(module, "rope_type", ""))  # a name, or a dict with one for each kind of layer


def _rope_from_a_fresh_start(
    former: Callable[..., Any], rotary: nn.Module, states: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Reset dynamic RoPE before each call. It keeps the frequencies of its longest input until it sees a short one."""
    former(rotary, states, torch.zeros_like(position_ids), *args, **kwargs)
    return former(rotary, states, position_ids, *args, **kwargs)


def transformers_attention(model: PreTrainedModel, findings: ProbeFindings) -> str:
    """Return which of transformers' own attention functions runs on groups of documents."""
    if not can_set_attention(model):
        return attention_of(model) or "eager"
    if any(needs.softcap or needs.sinks for needs in findings.needs.values()):
        return "eager"  # transformers' SDPA leaves out caps and sinks
    return "sdpa" if supports_sdpa(model) else "eager"


class IsolationSearch:
    """Tries the ways in turn, on the model itself.

    With `agree`, all ranks take each decision together, since under FSDP every pass is a collective.
    """

    def __init__(self, check: IsolationCheck, findings: ProbeFindings, *, agree: bool, weight_gradients: bool) -> None:
        self.check = check
        self.findings = findings
        self.agree = agree
        self.weight_gradients = weight_gradients
        self.model = check.model
        self.packed = check.packed
        self.last_failure = ""  # why the check refused the latest way
        self.warnings: list[str] = []

    def choose_backend(self, wanted: str) -> Backend:
        """Resolve `model.attention` for the modules that varlen kernels can serve."""
        findings = self.findings
        if findings.opaque or not findings.windows:
            return Backend("sdpa", {})  # no module will use it

        def choose_for(modules: list[nn.Module]) -> Backend:
            return choose_backend(wanted, findings.needs_of(modules), self.check.device, self.check.dtype, self.agree)

        wide = [module for module in findings.windows if findings.needs[module].head_size > WIDEST_HEAD]
        narrow = [module for module in findings.windows if module not in wide]
        if not wide or not narrow:
            return choose_for(narrow or wide)
        backend = choose_for(narrow)
        name_for_wide = choose_for(wide).name
        if name_for_wide == backend.name:
            return backend
        return replace(backend, for_wide_heads=name_for_wide)

    def run(self) -> IsolationResult:
        """Leave the first way that passes installed, or raise `IsolationRefused`. Call `install_isolation` first."""
        findings = self.findings
        if not findings.opaque:
            if result := self._try_native_kernels() or self._try_regrouping_modules():
                return result
            findings.opaque = f"no module could be found to blame, and {self.last_failure}"
            _regroup_whole_decoder(self.model, findings)
        if result := self._run_check():
            return result

        # The decoder may look at its padding. With a limit of 0, no document gets any.
        findings.limit = 0
        regrouped(self.model)[findings.decoder].limit = 0
        if result := self._run_check():
            return result
        raise IsolationRefused(self.last_failure)

    def _try_native_kernels(self) -> IsolationResult | None:
        native = self._find_native_regroupings()
        if not native:
            return None
        for regrouping in native:
            regrouping.native = True
        if result := self._run_check():
            return result
        for regrouping in native:
            regrouping.native = False
        self.warnings.append(f"Warning: the model's own kernels are not told the boundaries: {self.last_failure}.")
        return None

    def _try_regrouping_modules(self) -> IsolationResult | None:
        while True:
            if result := self._run_check():
                return result
            leaks = self._find_new_leaks()
            if not leaks:
                return None
            _regroup_modules(self.model, self.findings, leaks)

    def _run_check(self) -> IsolationResult | None:
        """Check the way that is installed. If any rank refuses it, keep the reason and return None."""
        is_whole = any(regrouping.whole for regrouping in regrouped(self.model).values())
        if is_whole and self.findings.decoder is self.model:
            self.packed.logit_map = None  # the head runs once for each group
        result = None
        failure = None
        try:
            result = self.check.run(self.weight_gradients)
        except Exception as error:  # a model may raise anything
            if isinstance(error, UnfitModel) or is_machine_failure(error):
                raise
            failure = brief(error) if isinstance(error, PackingError) else f"{type(error).__name__}: {brief(error)}"
            recover_from_failed_pass(self.packed)
        self.last_failure = first_reason(failure, self.agree) or ""
        if self.last_failure or result is None:
            return None
        return self._note_rare_weights(result)

    def _find_native_regroupings(self) -> list[Regrouping]:
        """Return those of the modules whose own kernels keep to the boundaries on every rank."""
        regroupings = regrouped(self.model)
        candidates = [
            module
            for module, regrouping in regroupings.items()
            if takes_keywords(module) and not regrouping.attends and regrouping.limit == math.inf
        ]
        native: list[nn.Module] = []
        if candidates:
            try:
                native = find_unchanged(self.packed, candidates, self.check.short, self.check.dtype, native=True)
            except Exception as error:
                self._recover_from(error)
        return [regroupings[module] for module in self._combine_over_ranks(native, set.intersection)]

    def _find_new_leaks(self) -> list[nn.Module]:
        """Return the modules that leak on any rank, and are not regrouped yet."""
        # Each module will run again on other boundaries, and only the carrier can hand those to its attention.
        carrier = carry_segments(self.model)
        attention: Any
        for attention in self.findings.windows:
            attention.packing_setting = replace(attention.packing_setting, carrier=carrier)

        leaks: list[nn.Module] = []
        try:
            leaks = find_leaks(self.packed, carrier, self.check.long, self.check.dtype)
        except Exception as error:
            self._recover_from(error)
            if isinstance(error, NotVarlen):  # the probe's two tokens were too few to show it
                leaks = [module for module in self.findings.windows if type(module) is type(error.module)]
        already_regrouped = regrouped(self.model)
        return [module for module in self._combine_over_ranks(leaks, set.union) if module not in already_regrouped]

    def _recover_from(self, error: Exception) -> None:
        """Go on after an error of the model, which may be of any kind. The check meets it too, and names it."""
        if is_machine_failure(error):
            raise error
        recover_from_failed_pass(self.packed)

    def _combine_over_ranks(self, modules: list[nn.Module], combine: Callable[..., set[str]]) -> list[nn.Module]:
        """Return the union or the intersection of all ranks' modules, in the same order on every rank."""
        names = {name for name, module in self.model.named_modules() if module in modules}
        if self.agree:
            names = combine(*gather_from_ranks(names))
        return [self.model.get_submodule(name) for name in sorted(names)]

    def _note_rare_weights(self, result: IsolationResult) -> IsolationResult:
        """Tell each regrouped module which of its weights a short document leaves unused, such as a compressor's."""
        regroupings = regrouped(self.model)
        if not any(regrouping.attends for regrouping in regroupings.values()):
            return result
        rare_weights = self.check.find_rare_weights()
        is_whole = any(regrouping.whole for regrouping in regroupings.values())
        users = set(layer_list(self.model) if is_whole else regroupings)
        for module_name, module in self.model.named_modules():
            if module not in users:
                continue
            prefix = f"{module_name}."
            names = tuple(sorted(name.removeprefix(prefix) for name in rare_weights if name.startswith(prefix)))
            if not is_whole:
                regroupings[module].rare_weights = names
            elif names:
                always_use_weights(module, names)
        return replace(result, unused_parameters=result.unused_parameters or bool(rare_weights))
