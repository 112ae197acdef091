"""Calling a method of `Worker` on every rank, and the case of one rank that runs in the caller's own process."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from packing.core.console import notice
from packing.core.errors import PackingError
from packing.engine.allocator import use_expandable_segments
from packing.engine.checks.hardware import refuse_unbuilt_gpu
from packing.model.agreement import working_alone
from packing.training.own_loop.worker import Worker
from packing.training.worker.context import DriverLink, Log


class Workers(ABC):
    count: int
    lost: str | None = None  # why they have been ended, if a failure has ended them

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of `Worker` on every rank with the same arguments. Return the results, in the ranks' order."""
        return self.call_each(method, [arguments] * self.count)

    @abstractmethod
    def call_each(self, method: str, arguments_by_rank: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Do the same, with arguments for each rank."""

    @abstractmethod
    def renew(self) -> None:
        """End the workers, and make new ones that have no model yet."""

    @abstractmethod
    def close(self) -> None:
        """End the workers, and free their memory. Calling it again does nothing."""


class InProcess(Workers):
    """It leaves the caller's process group, random generators, autograd modes and tensor defaults as they are."""

    count = 1

    def __init__(self, use_gpu: bool) -> None:
        self._device = torch.device("cpu")
        if use_gpu:
            if not torch.cuda.is_available():
                raise PackingError(f"train.use_gpu is true, but torch {torch.__version__} sees no GPU here.")
            self._device = torch.device("cuda", torch.cuda.current_device())
            refuse_unbuilt_gpu(self._device)
            if not torch.cuda.memory_reserved(self._device):  # or else the allocator is the caller's to set up
                use_expandable_segments(self._device)
            self._memory_fraction = torch.cuda.get_per_process_memory_fraction(self._device)
        self.worker: Worker | None = Worker(_DirectLink(), self._device)

    def call_each(self, method: str, arguments_by_rank: Sequence[tuple[Any, ...]]) -> list[Any]:
        assert self.worker
        (arguments,) = arguments_by_rank
        with (
            working_alone(),
            _with_torchs_own_defaults(),
            _keeping_random_states(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(self._device.type, enabled=False),
            torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext(),
        ):
            return [self.worker.run(method, *arguments)]

    def renew(self) -> None:
        self.close()
        self.worker = Worker(_DirectLink(), self._device)

    def close(self) -> None:
        if self.worker is None:
            return
        vars(self.worker).clear()  # a traceback that a notebook keeps may still refer to the worker
        self.worker = None
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            if torch.cuda.get_per_process_memory_fraction(self._device) != self._memory_fraction:
                torch.cuda.set_per_process_memory_fraction(self._memory_fraction, self._device)


class _DirectLink(DriverLink):
    def emit(self, event: object) -> None:
        if isinstance(event, Log):
            notice(event.text)

    def heartbeat(self) -> None:
        pass


@contextmanager
def _with_torchs_own_defaults() -> Iterator[None]:
    """Set aside the caller's `torch.set_default_dtype` and `set_default_device`, which no Ray worker has either."""
    dtype = torch.get_default_dtype()
    is_on_host = torch.get_default_device().type == "cpu"
    try:
        torch.set_default_dtype(torch.float32)
        with nullcontext() if is_on_host else torch.device("cpu"):  # that context slows every call of torch
            yield
    finally:
        torch.set_default_dtype(dtype)


@contextmanager
def _keeping_random_states() -> Iterator[None]:
    """Undo the engine's `torch.manual_seed`, which seeds every device."""
    seed = torch.initial_seed()
    host_state = torch.get_rng_state()
    gpu_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        yield
    finally:
        if not gpu_states and torch.cuda.is_available():  # CUDA takes the last seed that it was given when it starts
            torch.cuda.manual_seed_all(seed)
        torch.set_rng_state(host_state)
        torch.cuda.set_rng_state_all(gpu_states)
