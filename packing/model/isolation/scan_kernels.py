"""The optional kernels of hybrid models, and the way back to plain torch where one fails on this GPU.

transformers takes a scan or convolution from fla, causal-conv1d or mamba-ssm whenever that package can be imported.
It may still raise once it runs: some of fla's backward kernels do on Hopper, with Triton 3.4 to 3.7.0.
"""

import importlib.util
import inspect
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import nn

from packing.compat.transformers import kernel_dispatch_of, model_files
from packing.core.errors import brief
from packing.model.agreement import first_reason
from packing.model.devices import autocast
from packing.model.failures import causes_of, is_machine_failure, recover_from_failed_pass
from packing.model.isolation.regroup import regrouped
from packing.model.packed import PackedModel
from packing.model.structure import base_of, using_attention


@dataclass(frozen=True)
class _Distribution:
    name: str  # on PyPI
    how_to_install: str


_DISTRIBUTIONS = {  # by the name of the package that each installs
    "fla": _Distribution("flash-linear-attention", "Install this package with its `hybrid` extra."),
    "causal_conv1d": _Distribution(
        "causal-conv1d", "Run `pip install --no-build-isolation causal-conv1d`, which needs nvcc."
    ),
    "mamba_ssm": _Distribution("mamba-ssm", "Run `pip install --no-build-isolation mamba-ssm`, which needs nvcc."),
}
_TRIED_TOKENS = 130  # more than two of a scan's chunks
_TAKE_THE_SLOW_PATH = "take transformers' plain torch path, which is far slower and takes more memory"


@dataclass(frozen=True)
class _KernelFailure:
    package: str
    message: str


@dataclass(frozen=True)
class _KernelSwitch:
    """A function in one of transformers' model files, which calls a package's kernel in place of its own code."""

    model_file: ModuleType
    name: str
    package: str
    dispatcher: object  # what the name stands for in the file
    torch_function: Callable[..., Any]

    def use_torch(self) -> None:
        setattr(self.model_file, self.name, self._call_torch)

    def use_kernel(self) -> None:
        setattr(self.model_file, self.name, self.dispatcher)

    def _call_torch(self, *args: Any, **kwargs: Any) -> Any:
        # The torch path would ignore the boundaries, and leak.
        if kwargs.get("cu_seqlens") is not None or kwargs.get("seq_idx") is not None:
            raise ValueError(f"Without {_DISTRIBUTIONS[self.package].name}, {self.name} cannot keep documents apart.")
        return self.torch_function(*args, **kwargs)


def drop_failing_kernels(packed: PackedModel, seq_len: int, dtype: torch.dtype, agree: bool) -> list[str]:
    """Try a training pass, and go back to torch for each package that raises on any rank. Return the warnings."""
    warnings = []
    while switches := _switches_in_use(packed):
        packages = {switch.package for switch in switches}
        failure = _try_training_pass(packed, min(seq_len, _TRIED_TOKENS), dtype, packages)
        failure = first_reason(failure, agree)
        if failure is None:
            break
        for switch in switches:
            if switch.package == failure.package:
                switch.use_torch()
        name = _DISTRIBUTIONS[failure.package].name
        warnings.append(f"Warning: {name} fails on this GPU, so its layers {_TAKE_THE_SLOW_PATH}: {failure.message}")
    return warnings


@contextmanager
def without_kernels(model: nn.Module) -> Iterator[None]:
    """Run the model's scans and convolutions in plain torch, which takes any precision, within a `with` block."""
    switches = _switches_in_use(model)
    for switch in switches:
        switch.use_torch()
    try:
        yield
    finally:
        for switch in switches:
            switch.use_kernel()


def missing_kernel_warnings(model: nn.Module, device: torch.device) -> list[str]:
    """Return a warning for each package that would make this model faster on a GPU, and is not installed."""
    if device.type != "cuda":
        return []
    source_code = ""
    for model_file in model_files(regrouped(model)):
        with suppress(OSError, TypeError):  # a module may have no file
            source_code += inspect.getsource(model_file)
    warnings = []
    for package, distribution in _DISTRIBUTIONS.items():
        # A model file imports the package, or names it to transformers' dispatcher.
        is_wanted = re.search(rf'from {package}\b|, "{package}"', source_code)
        if is_wanted and not importlib.util.find_spec(package):
            warnings.append(
                f"Warning: without {distribution.name}, some of this model's layers {_TAKE_THE_SLOW_PATH}. "
                f"{distribution.how_to_install}"
            )
    return warnings


def _try_training_pass(
    packed: PackedModel, tokens: int, dtype: torch.dtype, packages: set[str]
) -> _KernelFailure | None:
    """Run forward and backward, and say which of the packages raised. The isolation check will name any other error."""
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
        recover_from_failed_pass(packed)
        for package in _packages_in_traceback(error):
            if package in packages:
                return _KernelFailure(package, brief(error))
    finally:
        packed.zero_grad(set_to_none=True)
    return None


def _packages_in_traceback(error: BaseException) -> Iterator[str]:
    """Yield the top-level package of each frame that the error and its causes have passed."""
    for cause in causes_of(error):
        for frame, _line in traceback.walk_tb(cause.__traceback__):
            yield frame.f_globals.get("__name__", "").partition(".")[0]


def _switches_in_use(model: nn.Module) -> list[_KernelSwitch]:
    """Return a switch for each function of the model's files that calls a package's kernel at present."""
    switches = []
    for model_file in model_files(model.modules()):
        for name, value in list(vars(model_file).items()):
            dispatch = kernel_dispatch_of(value)
            if dispatch and dispatch.package in _DISTRIBUTIONS:
                switches.append(_KernelSwitch(model_file, name, dispatch.package, value, dispatch.torch_function))
    return switches
