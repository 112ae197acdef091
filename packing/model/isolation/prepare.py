"""Making a transformers model safe for packed input, in the cheapest way that passes the isolation check."""

import collections
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from packing.core.console import notice
from packing.core.errors import PackingError, brief
from packing.core.image_spans import ImageSetup
from packing.model.agreement import first_reason, from_ranks
from packing.model.attention.backends import WIDEST_HEAD, Backend, choose_backend
from packing.model.attention.varlen import KERNELS, NAME, Carrier, LayerSetting, NotVarlen
from packing.model.failures import is_machine_failure
from packing.model.isolation.check import Check, Isolation, Refused, Unfit, awakened
from packing.model.isolation.groups import MOST_PADDING
from packing.model.isolation.leaks import find_leaks, find_native
from packing.model.isolation.own_loss import prepare_own_loss
from packing.model.isolation.probe import Findings, probe
from packing.model.isolation.regroup import Regrouping, carry_segments, regroup, regrouped, takes_keywords
from packing.model.isolation.scan_kernels import drop_failing_kernels, missing_kernels
from packing.model.isolation.vision_check import prepare_images
from packing.model.packed import PackedModel
from packing.model.structure import attention_of, base_of, is_multimodal, set_attention
from packing.model.weights.matmuls import replace_forward


@dataclass(frozen=True)
class Prepared:
    backend: Backend
    isolation: Isolation
    way: str = "varlen attention"  # how documents are kept apart, and what that costs
    warnings: tuple[str, ...] = ()


def prepare_model(
    model: Any,
    seq_len: int,
    *,
    dtype: torch.dtype | None = None,
    attention: str = "auto",
    images: ImageSetup | None = None,
) -> Any:
    """Make a transformers causal language model safe for packed batches, in place, or raise `PackingError`.

    Call it once the model is on its device, and before wrapping it. `dtype` is the precision that you will compute
    in, if you use autocast. Afterwards the model refuses packed input that comes without its boundaries,
    and its loss follows a batch's `loss_weights`. For data with images, give `images=batches.images`.
    """
    dtype = dtype or model.dtype
    if dtype not in (torch.float32, torch.bfloat16) or attention not in ("auto", *KERNELS):
        raise PackingError(f"dtype should be float32 or bfloat16, and attention auto or one of {', '.join(KERNELS)}.")
    training, packed = model.training, PackedModel(model)
    prepared = prepare(packed, seq_len, dtype, attention, forward_tokens=None, images=images)
    with naming_failures(model):
        remarks = prepare_own_loss(model, Check(packed, dtype, seq_len))
    for line in [*[f"Isolation: {prepared.way}"] * bool(regrouped(model)), *prepared.warnings, *remarks]:
        notice(line)
    return model.train(training)


def prepare(
    packed: PackedModel,
    seq_len: int,
    dtype: torch.dtype,
    attention: str = "auto",
    forward_tokens: int | None = 0,
    weight_gradients: bool = True,
    agree: bool = False,
    images: ImageSetup | None = None,
) -> Prepared:
    """The model is left in training mode. `forward_tokens`: None if it is not known. `agree`: with the other ranks."""
    model = base_of(packed.model)
    vars(model).pop("packing_vision", None)  # these two are of an earlier call
    for module in regrouped(model):
        module.packing_regrouping = None  # type: ignore[assignment]
    drop_hub_kernels(model)
    with naming_failures(model), awakened(packed):
        failing_kernels = drop_failing_kernels(packed, seq_len, dtype, agree)
        found = probe(packed, seq_len, dtype, math.inf if forward_tokens is None else forward_tokens)
        check = Check(packed, dtype, seq_len, forward_tokens or 0)
        search = _Search(check, found, agree, weight_gradients)
        backend = search.install_attention(attention)
        isolation = search.run()
    packed.train()
    if images and found.opaque:
        raise PackingError(f"{type(model).__name__} cannot be packed with images, because {found.opaque}.")
    isolation = prepare_images(check, images, isolation, agree) if images else isolation
    if not found.windows:
        backend = Backend(_own_attention(model, found), {"varlen attention": "no layer of this model can take it"})
    warnings = (*failing_kernels, *search.warnings, *missing_kernels(model, check.device))
    return Prepared(backend, isolation, describe_way(model, found), warnings)


def drop_hub_kernels(model: Any) -> None:
    """Undo transformers' `use_kernels`, which is on by default.

    On a GPU, each `train()` or `eval()` would download kernels from the hub, and fail where it cannot. They would
    replace layers after the isolation check has passed, and `plan` has traced none of them.
    """
    for module in model.modules():
        if getattr(module, "use_kernels", False):
            module.use_kernels = False


@contextmanager
def naming_failures(model: Any) -> Iterator[None]:
    name = type(base_of(model)).__name__
    try:
        yield
    except Refused as reason:
        raise PackingError(f"{name} is refused by the isolation check: {reason}.") from None
    except Exception as error:  # a model may raise anything
        if isinstance(error, PackingError) or is_machine_failure(error):
            raise
        raise PackingError(f"{name} does not run on text alone: {type(error).__name__}: {brief(error)}") from error


def install(model: Any, found: Findings, backend: Backend) -> None:
    """The way that the probe alone suggests."""
    if found.opaque:
        return _regroup_whole(model, found)
    carried = found.mixers or not found.by_keyword or is_multimodal(model.config) or hasattr(model, "packing_carrier")
    carrier = carry_segments(model) if carried else None
    for module, window in found.windows.items():
        name = backend.for_wide_heads if found.needs[module].head_size > WIDEST_HEAD else None
        module.packing_setting = LayerSetting(name or backend.name, window, carrier)  # type: ignore[assignment]
    set_attention(model, NAME)
    _regroup_modules(model, found, found.mixers)


def _regroup_modules(model: Any, found: Findings, modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if "dynamic" in str(getattr(module, "rope_type", "")):
            replace_forward(module, _from_a_fresh_start)
        inside = [each for each in module.modules() if each in found.needs]
        limit = found.limit if hasattr(module, "rope_type") else math.inf
        masks, attention = found.masks.get(module, {}) if inside else {}, _own_attention(model, found)
        regroup(module, Regrouping(carry_segments(model), attention, masks, limit, attends=bool(inside)))
        found.windows = {each: window for each, window in found.windows.items() if each not in inside}


def _carry(model: Any, found: Findings) -> Carrier:
    carrier = carry_segments(model)
    for module in found.windows:
        module.packing_setting = replace(module.packing_setting, carrier=carrier)  # type: ignore[type-var]
    return carrier


def _regroup_whole(model: Any, found: Findings) -> None:
    for module in regrouped(model):
        module.packing_regrouping = None  # type: ignore[assignment]
    for module in model.modules():
        if "dynamic" in str(getattr(module, "rope_type", "")) and found.limit < math.inf:
            replace_forward(module, _from_a_fresh_start)
    found.windows, attention = {}, _own_attention(model, found)
    set_attention(model, attention)
    regroup(found.decoder, Regrouping(carry_segments(model), attention, limit=found.limit, attends=True, whole=True))


def _from_a_fresh_start(former: Any, rotary: Any, states: Any, position_ids: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamic RoPE keeps the frequencies of its longest input, until it has seen a short one."""
    former(rotary, states, torch.zeros_like(position_ids), *args, **kwargs)
    return former(rotary, states, position_ids, *args, **kwargs)


def _own_attention(model: Any, found: Findings) -> str:
    """transformers' SDPA leaves out caps and sinks."""
    if not model._can_set_attn_implementation():
        return attention_of(model) or "eager"
    plain = not any(each.softcap or each.sinks for each in found.needs.values())
    return "sdpa" if model._supports_sdpa and plain else "eager"


class _Search:
    """All ranks take each decision together, since under FSDP every pass is a collective."""

    def __init__(self, check: Check, found: Findings, agree: bool, weight_gradients: bool) -> None:
        self.check, self.found, self.agree, self.weight_gradients = check, found, agree, weight_gradients
        self.model, self.packed, self.reason = check.model, check.packed, ""
        self.warnings: list[str] = []

    def install_attention(self, wanted: str) -> Backend:
        found, backend = self.found, Backend("sdpa", {})

        def choose(modules: list[nn.Module]) -> Backend:
            return choose_backend(wanted, found.needs_of(modules), self.check.device, self.check.dtype, self.agree)

        wide = [each for each in found.windows if found.needs[each].head_size > WIDEST_HEAD]
        if found.windows and not found.opaque:
            backend = choose([each for each in found.windows if each not in wide] or wide)
            if 0 < len(wide) < len(found.windows) and (other := choose(wide).name) != backend.name:
                backend = replace(backend, for_wide_heads=other)
        install(self.model, found, backend)
        return backend

    def run(self) -> Isolation:
        for _ in self._ways():
            if any(each.whole for each in regrouped(self.model).values()) and self.found.decoder is self.model:
                self.packed.logit_map = None  # the head runs once for each group
            if isolation := self._attempt():
                return self._with_rare_weights(isolation)
        raise Refused(self.reason)

    def _ways(self) -> Iterator[None]:
        """Installs each in turn, cheapest first."""
        found, model = self.found, self.model
        if not found.opaque:
            if native := self._native():
                yield
                for each in native:
                    each.native = False
                self.warnings.append(f"Warning: the model's own kernels are not told the boundaries: {self.reason}.")
            yield
            while leaks := self._leaks():
                _regroup_modules(model, found, leaks)
                yield
            found.opaque = f"no module could be found to blame, and {self.reason}"
            _regroup_whole(model, found)
        yield
        found.limit = regrouped(model)[found.decoder].limit = 0  # it may look at its padding
        yield

    def _attempt(self) -> Isolation | None:
        isolation, reason = None, ""
        try:
            isolation = self.check(self.weight_gradients)
        except Exception as error:  # a model may raise anything
            if isinstance(error, Unfit) or is_machine_failure(error):
                raise
            reason = brief(error) if isinstance(error, PackingError) else f"{type(error).__name__}: {brief(error)}"
            self._recover()
        self.reason = first_reason(reason, self.agree) or ""
        return None if self.reason else isolation

    def _native(self) -> list[Regrouping]:
        ways = regrouped(self.model)
        candidates = [e for e, way in ways.items() if takes_keywords(e) and not way.attends and way.limit == math.inf]
        native: list[nn.Module] = []
        with self._tolerating():
            native = find_native(self.packed, candidates, self.check.short, self.check.dtype) if candidates else []
        chosen = [ways[each] for each in self._agreed(native, set.intersection)]
        for each in chosen:
            each.native = True
        return chosen

    def _leaks(self) -> list[nn.Module]:
        carrier, leaks = _carry(self.model, self.found), []
        with self._tolerating():
            try:
                leaks = find_leaks(self.packed, carrier, self.check.long, self.check.dtype)
            except NotVarlen as error:  # only a long input has shown it
                leaks = [each for each in self.found.windows if type(each) is type(error.module)]
                raise
        return [each for each in self._agreed(leaks, set.union) if each not in regrouped(self.model)]

    def _with_rare_weights(self, isolation: Isolation) -> Isolation:
        """Such as those of a compressor, which a short document does not fill."""
        ways = regrouped(self.model)
        if not any(each.attends for each in ways.values()):
            return isolation
        rare = self.check.rare_weights()
        for name, module in self.model.named_modules():
            if module in ways and not ways[module].whole:
                own = (each.removeprefix(f"{name}.") for each in rare if each.startswith(f"{name}."))
                ways[module].rare_weights = tuple(sorted(own))
        return replace(isolation, unused_parameters=isolation.unused_parameters or bool(rare))

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the check meets it too, and names it
            if is_machine_failure(error):
                raise
            self._recover()

    def _recover(self) -> None:
        """From a pass that was cut short."""
        getattr(self.packed, "reset_iter_state", lambda: None)()  # FSDP's
        self.packed.zero_grad(set_to_none=True)

    def _agreed(self, modules: list[nn.Module], combine: Any) -> list[nn.Module]:
        names = {name for name, each in self.model.named_modules() if each in modules}
        return [self.model.get_submodule(each) for each in sorted(combine(*from_ranks(names, self.agree)))]


def describe_way(model: Any, found: Findings, counted: bool = True) -> str:
    ways, groups = regrouped(model), f"on groups of documents of like length, with at most {MOST_PADDING:.0%} padding"
    if any(each.whole for each in ways.values()):
        groups = groups if found.limit else "on each length of document by itself"
        return (
            f"the whole decoder runs {groups}, because {found.opaque}. "
            "That takes a pass for each group, about ten to a pack, and its layers are not compiled"
        )

    def named(native: bool) -> str:
        counts = collections.Counter(type(each).__name__ for each, way in ways.items() if way.native == native)
        return ", ".join(f"{count} × " * counted + name for name, count in counts.items())

    parts = ["varlen attention"] * bool(found.windows)
    parts += [f"{named(True)} give the boundaries to their own kernels, with no padding"] * bool(named(True))
    parts += [f"{named(False)} run {groups} and about ten calls to a pack; the rest stays packed"] * bool(named(False))
    return "; ".join(parts) or "no layer mixes tokens"
