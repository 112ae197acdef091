"""The optional kernels of hybrid models, and the way back to plain torch where one fails on this GPU.

transformers takes a scan or convolution from fla, causal-conv1d or mamba-ssm whenever that package can be imported.
It may still raise once it runs: some of fla's backward kernels do on Hopper, with Triton 3.4 to 3.7.0.
"""

import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import nn

from packing.core.errors import brief
from packing.model.agreement import first_reason
from packing.model.attention.backends import autocast
from packing.model.failures import causes_of, is_machine_failure
from packing.model.isolation.regroup import regrouped
from packing.model.packed import PackedModel
from packing.model.structure import base_of, using_attention

# For each module name: the package's name on PyPI, and how to install it.
PACKAGES = {
    "fla": ("flash-linear-attention", "Install this package with its `hybrid` extra."),
    "causal_conv1d": ("causal-conv1d", "Run `pip install --no-build-isolation causal-conv1d`, which needs nvcc."),
    "mamba_ssm": ("mamba-ssm", "Run `pip install --no-build-isolation mamba-ssm`, which needs nvcc."),
}
_TRIED_TOKENS = 130  # more than two of a scan's chunks
_SLOWER = "take transformers' plain torch path, which is far slower and takes more memory"


@dataclass(frozen=True)
class _KernelSwitch:
    """A function in one of transformers' model files, which calls a package's kernel in place of its own code."""

    model_file: ModuleType
    name: str
    package: str
    dispatcher: Any  # what the name stands for in the file
    in_torch: Callable[..., Any]

    def use_torch(self) -> None:
        setattr(self.model_file, self.name, self._call_torch)

    def use_kernel(self) -> None:
        setattr(self.model_file, self.name, self.dispatcher)

    def _call_torch(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("cu_seqlens") is not None or kwargs.get("seq_idx") is not None:
            raise ValueError(f"Without {PACKAGES[self.package][0]}, {self.name} cannot keep documents apart.")
        return self.in_torch(*args, **kwargs)


def drop_failing_kernels(packed: PackedModel, seq_len: int, dtype: torch.dtype, agree: bool) -> list[str]:
    """Try a training pass, and go back to torch for each package that raises on any rank. Returns the warnings."""
    warnings = []
    while switches := _switches_in_use(packed):
        packages = {switch.package for switch in switches}
        failure = first_reason(_try_training_pass(packed, min(seq_len, _TRIED_TOKENS), dtype, packages), agree)
        if failure is None:
            break
        package, reason = failure
        for switch in switches:
            if switch.package == package:
                switch.use_torch()
        warnings.append(f"Warning: {PACKAGES[package][0]} fails on this GPU, so its layers {_SLOWER}: {reason}")
    return warnings


@contextmanager
def without_kernels(model: nn.Module) -> Iterator[None]:
    """Meanwhile the model's scans and convolutions run in plain torch, which takes any precision."""
    switches = _switches_in_use(model)
    for switch in switches:
        switch.use_torch()
    try:
        yield
    finally:
        for switch in switches:
            switch.use_kernel()


def missing_kernels(model: nn.Module, device: torch.device) -> list[str]:
    """A warning for each package that would make this model faster on a GPU, and is not installed."""
    sources = ""
    for model_file in _model_files(regrouped(model)) if device.type == "cuda" else ():
        with suppress(OSError, TypeError):
            sources += inspect.getsource(model_file)
    return [
        f"Warning: without {distribution}, some of this model's layers {_SLOWER}. {advice}"
        for package, (distribution, advice) in PACKAGES.items()
        if re.search(rf'from {package}\b|, "{package}"', sources) and not importlib.util.find_spec(package)
    ]


def _try_training_pass(
    packed: PackedModel, tokens: int, dtype: torch.dtype, packages: set[str]
) -> tuple[str, str] | None:
    """The package that raised, and what it said. Any other error is left for the isolation check to name."""
    packed.train()  # some kernels are used only in training
    device = next(packed.parameters()).device
    ids = torch.ones(1, tokens, dtype=torch.long, device=device)
    try:
        with using_attention(base_of(packed.model), "eager"), autocast(device, dtype):
            loss = packed(input_ids=ids, use_cache=False).logits.mean()
        loss.backward()
    except Exception as error:  # a kernel or its compiler may raise anything
        if is_machine_failure(error):
            raise
        getattr(packed, "reset_iter_state", lambda: None)()  # FSDP's, after a pass that was cut short
        frames = (frame for cause in causes_of(error) for frame, _ in traceback.walk_tb(cause.__traceback__))
        callers = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
        return next(((package, brief(error)) for package in callers if package in packages), None)
    finally:
        packed.zero_grad(set_to_none=True)
    return None


def _model_files(modules: Iterable[nn.Module]) -> set[ModuleType]:
    return {sys.modules[name] for module in modules if (name := type(module).__module__) in sys.modules}


def _switches_in_use(model: nn.Module) -> list[_KernelSwitch]:
    """transformers has no setting for these. What each dispatches to is known only to its closure."""
    switches = []
    for model_file in _model_files(model.modules()):
        for name, value in list(vars(model_file).items()):
            # Where the `kernels` package is installed, the function is wrapped in a module.
            function = _closure(type(value).forward).get("func") if isinstance(value, nn.Module) else value
            closure = _closure(function)
            if closure.get("is_new_implementation"):
                package = closure["implementation"].__module__.partition(".")[0]
                if package in PACKAGES:
                    switches.append(_KernelSwitch(model_file, name, package, value, closure["torch_function"]))
    return switches


def _closure(function: Any) -> dict[str, Any]:
    has_closure = inspect.isfunction(function) and function.__closure__
    return dict(inspect.getclosurevars(function).nonlocals) if has_closure else {}
