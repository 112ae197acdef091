"""The teacher of distillation: a second, frozen model that runs on the student's micro-batches.

It is sharded if the student is. It has no gradient, no optimizer and no place in a checkpoint.
"""

from dataclasses import dataclass, replace

import torch

from packing.engine.checks.model import CheckedModel, check_model
from packing.engine.distributed.layout import ParallelLayout
from packing.engine.distributed.replication import Alone, Sharded
from packing.engine.layers.slicing import slice_mlps
from packing.engine.settings import EngineSettings
from packing.model.batch import Batch
from packing.model.devices import autocast
from packing.model.heads.base import FinalStates, Head, HeadOutput, LogitMap
from packing.model.packed import PackedModel
from packing.model.structure import layers_of


def teacher_settings(student: EngineSettings) -> EngineSettings:
    """Return the settings with which the teacher is built and checked."""
    return student.updated(trains=False, float8=False, expert_parallel=1)


def teacher_layout(student: ParallelLayout) -> ParallelLayout:
    """Return the student's layout without expert parallelism. A teacher's experts are sharded as its other weights."""
    return replace(student, experts=None)


class Teacher:
    def __init__(
        self, packed: PackedModel, checked: CheckedModel, settings: EngineSettings, dtype: torch.dtype
    ) -> None:
        """`packed` is safe for packs already, and `settings` are the teacher's. See also `Teacher.start`."""
        self.packed = packed.eval()
        self.checked = checked
        self.dtype = dtype
        self.parallel = Sharded(packed, gathered_layers=0) if settings.sharded else Alone(packed)
        self.parallel.reshard()
        if settings.offload:  # it saves no input to offload, but a whole MLP of its own could be the step's peak
            slice_mlps(layers_of(packed.model), settings, compiler=None)

    @classmethod
    def start(
        cls, packed: PackedModel, settings: EngineSettings, layout: ParallelLayout, dtype: torch.dtype
    ) -> "Teacher":
        """Put the model through the checks that a student passes. Every rank calls it.

        `packed` has been assembled under these `settings` and this `layout`, from the two functions above.
        """
        packed.switch_off_dropout()
        packed.router_coefficient = 0
        return cls(packed, check_model(packed, settings, layout, dtype), settings, dtype)

    @property
    def vocab_size(self) -> int:
        return int(self.packed.model.config.get_text_config().vocab_size)

    @torch.no_grad()
    def predict(self, batch: Batch) -> FinalStates:
        """Return the states from which its logits are made, with a row for each of the batch's distinct targets.

        Under FSDP this is a collective, and the output layer stays gathered until `parallel.reshard()`.
        """
        with autocast(batch.targets.device, self.dtype):
            hidden = self.packed(replace(batch, copies=None), _PredictorStates()).values
        logit_map = self.packed.logit_map
        if logit_map is None:
            return FinalStates(hidden, None, LogitMap(), self.vocab_size)
        output_layer = self.packed.model.get_output_embeddings()
        return FinalStates(hidden.to(self.dtype), output_layer, logit_map, self.vocab_size)


@dataclass(frozen=True)
class _PredictorStates(Head):
    """Its values are the hidden states before the targets."""

    def __call__(self, states: FinalStates, batch: Batch, predict: bool) -> HeadOutput:
        nothing = states.hidden.new_zeros(0)
        return HeadOutput(nothing, nothing, values=states.hidden.index_select(0, batch.predictors))
