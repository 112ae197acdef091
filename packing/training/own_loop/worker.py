"""One rank of `packing.Engine`. The driver calls the same method on every rank, and keeps all the counts itself."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from packing.checkpoint.folders import Checkpoint
from packing.checkpoint.record import ModelRecord, Record
from packing.checkpoint.tensor_store import TensorStore
from packing.compat.torch_checkpoint import copy_to_host
from packing.core.errors import PackingError, brief
from packing.core.tokens import StepCounts
from packing.engine.allocator import available_memory
from packing.engine.generation.sampling import Answer, Prompt, Sampling
from packing.engine.reference import REFERENCE
from packing.engine.results import StepResult
from packing.engine.settings import EngineSettings
from packing.engine.state import model_tensors
from packing.exporting.adapter_files import AdapterFiles
from packing.exporting.model_folder import PRETRAINED, write_model
from packing.model.agreement import first_reason
from packing.model.failures import is_out_of_gpu_memory, recover_from_failed_pass
from packing.objectives.base import Metrics, Objective, Targets
from packing.objectives.user_function import FunctionObjective
from packing.planner.gpus import TENSOR_SHARE
from packing.storage.location import Location, writing_to
from packing.stream.batching.steps import RankStep
from packing.training.job.own_loop import ObjectiveRecipe, OwnLoopJob
from packing.training.worker.context import DriverLink
from packing.training.worker.network import host_group
from packing.training.worker.saver import write_tensors
from packing.training.worker.settings import objective_of
from packing.training.worker.setup import EngineSetup


class OutOfMemory(PackingError):
    """A call ran out of GPU memory on some rank."""


@dataclass(frozen=True)
class Started:
    """What the driver must know of the workers. It is the same on every rank."""

    settings: EngineSettings  # with no `auto` left
    shares_prefixes: bool
    is_on_gpu: bool
    lower_memory_limit: float | None  # as in `EngineSetup`
    model: ModelRecord


class Worker:
    def __init__(self, link: DriverLink, device: torch.device) -> None:
        self.link = link
        self.device = device
        self._adapter_files = AdapterFiles()

    def run(self, method: str, *arguments: Any) -> Any:
        """Call a method. This is the driver's one way in."""
        try:
            return getattr(self, method)(*arguments)
        except Exception as error:
            if not is_out_of_gpu_memory(error):
                raise
        # Outside the handler, so that no traceback keeps the failed pass's tensors alive.
        raise self._setup.explain_out_of_memory() if method == "start" else OutOfMemory("Out of GPU memory.")

    def start(self, job: OwnLoopJob) -> Started:
        """Load the model, and put it through all that a run does before its first step."""
        self.job = job
        objective = objective_of(job.config.train)
        self._setup = EngineSetup(self._beside_other_tensors(job), self.link, self.device, origin=None)
        self._setup.choose_settings(objective)
        self.engine = self._setup.start_engine(objective)
        self._teacher = self.engine.teacher
        self._adapter_only = bool(job.config.model.lora)
        self._was_checked_with_dropout = not objective.trains_without_dropout
        self._always_holds_reference = objective.holds_reference
        if objective.holds_reference:
            self.engine.keep_reference()
        self._setup.warm_up(self.engine, objective)
        self._hosts = host_group() if self.engine.layout.ranks > 1 else None
        return Started(
            settings=self.engine.settings,
            shares_prefixes=self.engine.sharing,
            is_on_gpu=self.device.type == "cuda",
            lower_memory_limit=self._setup.lower_memory_limit,
            model=job.model_record(self._setup.fresh_tokens, self._setup.precision.bfloat16_usable),
        )

    def generate(self, prompts: list[Prompt], sampling: Sampling) -> list[list[Answer]] | None:
        """The first rank returns each prompt's answers."""
        answers = self.engine.generate(prompts, sampling)
        return answers if self.engine.layout.rank == 0 else None

    def log_probs(self, work: RankStep) -> list[np.ndarray]:
        """Return [targets] for each of this rank's micro-batches."""
        return [values.float().cpu().numpy() for values in self.engine.log_probs(work)]

    def forward_backward(self, work: RankStep, recipe: ObjectiveRecipe) -> StepResult:
        objective = recipe.make()
        self._prepare_for(objective, steps_taken=work.info.number - 1)
        if not isinstance(objective, FunctionObjective) or self.engine.layout.ranks == 1:
            return self.engine.forward_backward(work, objective)
        patient = _PatientFunction(objective.code, reference_in_rows=objective.reference_in_rows)
        result = self.engine.forward_backward(work, patient, lambda: [bool(patient.failures)])
        if any(result.signals):
            raise PackingError(first_reason(next(iter(patient.failures), None), agree=True))
        return result

    def optim_step(self, lr: float) -> None:
        self.engine.optim_step(lr)

    def zero_grad(self) -> None:
        self.engine.zero_grad()

    def recover(self, drop_gradients: bool) -> None:
        """Get ready for another call, after one that was cut short."""
        self.engine.packed.train()
        if drop_gradients and self.engine.layout.ranks == 1:
            recover_from_failed_pass(self.engine.packed)
        elif drop_gradients:  # every rank has finished its passes, or the workers would have been ended
            self.engine.zero_grad()
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def write_checkpoint(self, checkpoint: Checkpoint) -> dict[str, tuple[int, str]]:
        """Write all of a checkpoint but its record. The first rank returns each file's size and checksum."""
        tensors = self.engine.state_tensors(adapter_only=self._adapter_only) | self._setup.mirror.tensors
        if self.device.type != "cpu":
            tensors = copy_to_host(tensors)
        with _writing(checkpoint.folder):
            store = write_tensors(tensors, checkpoint, self._hosts, self.link.heartbeat)
            if self.engine.layout.rank == 0:
                for name, data in self._pretrained_files().items():
                    store.write(f"{PRETRAINED}/{name}", data)
        return store.written

    def load(self, checkpoint: Checkpoint) -> None:
        """Take the checkpoint's weights, optimizer state and reference model, and drop any gradients."""
        store = TensorStore(checkpoint.folder, self.link.heartbeat)
        has_reference = any(name.startswith(REFERENCE) for name in store.shapes())
        held_before = self.engine.reference
        if has_reference and not held_before:
            self.engine.keep_reference()
        try:
            self.engine.load_state(store, adapter_only=self._adapter_only, may_lack_reference=True)
        except PackingError:
            self.engine.reference = held_before
            raise
        if not has_reference and not self._always_holds_reference:
            self.engine.reference = None
        self.engine.zero_grad()

    def export(self, record: Record, folder: Location, dtype: str, adapter: bool) -> None:
        """Write the weights as they are now, with no checkpoint in between. Every rank sends the first its shards."""
        is_first = self.engine.layout.rank == 0
        tensors = {}
        for name, tensor in model_tensors(self.engine.model, self._adapter_only).items():
            if isinstance(tensor, DTensor):
                tensor = tensor.full_tensor()
                tensor = tensor.cpu() if is_first else tensor
                self.link.heartbeat()
            if is_first:
                tensors[name] = tensor
        if is_first:
            weights = _LiveWeights(tensors | self._setup.mirror.tensors, self._pretrained_files(), self.link)
            with _writing(folder):
                write_model(weights, record, folder, dtype=dtype, adapter=adapter, adapter_files=self._adapter_files)

    def _beside_other_tensors(self, job: OwnLoopJob) -> OwnLoopJob:
        """In the caller's process, plan only for the GPU memory that the caller's own tensors leave."""
        taken = torch.cuda.memory_allocated(self.device) if self.device.type == "cuda" else 0
        if not taken:
            return job
        room = TENSOR_SHARE * (available_memory(self.device) - taken)
        return replace(job, memory_limit=min(room, job.memory_limit or room))

    def _prepare_for(self, objective: Objective, steps_taken: int) -> None:
        """Do what a run does for its one objective before step 1."""
        if objective.trains_without_dropout:
            self.engine.packed.switch_off_dropout()
        elif self._was_checked_with_dropout:
            self.engine.packed.switch_on_dropout()
        if objective.holds_reference and not self.engine.reference:
            self.engine.keep_reference()
            if steps_taken:
                self.link.log(f"The reference model is a copy of the weights after step {steps_taken:,}.")
        self.engine.teacher = self._teacher if objective.teacher_name else None

    def _pretrained_files(self) -> dict[str, bytes]:
        return self._setup.mirror.files | self.job.model.processor_files | self.job.model.tokenizer_files


@dataclass(frozen=True)
class _PatientFunction(FunctionObjective):
    """Keeps the function's error until the call ends. If one rank raised it at once, the others would wait for ever."""

    failures: list[str] = field(default_factory=list)

    def loss(self, log_probs: Tensor, targets: Targets, step: StepCounts) -> tuple[Tensor, Metrics]:
        try:
            return super().loss(log_probs, targets, step)
        except PackingError as error:
            self.failures.append(str(error))
            return 0 * log_probs.sum(), {}


@dataclass(frozen=True)
class _LiveWeights:
    """The model's own tensors, as an export would read them from a checkpoint."""

    tensors: dict[str, Tensor]
    files: dict[str, bytes]  # of the folder `PRETRAINED`
    link: DriverLink

    def shapes(self) -> dict[str, Any]:
        return {name: SimpleNamespace(size=tensor.shape, properties=tensor) for name, tensor in self.tensors.items()}

    def load(self, tensors: dict[str, Tensor], alone: bool = False) -> None:
        for name, tensor in tensors.items():
            tensor.copy_(self.tensors[name])
        self.link.heartbeat()

    def read_folder(self, name: str) -> dict[str, bytes]:
        return dict(self.files)


@contextmanager
def _writing(folder: Location) -> Iterator[None]:
    """Make any failure of the storage a `PackingError`, after which the workers go on."""
    try:
        with writing_to(folder):
            yield
    except OSError as error:
        raise PackingError(f"Cannot write to {folder}: {brief(error)}") from error
