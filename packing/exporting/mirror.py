"""What a run takes from its base before step 1, so that each of its checkpoints can be exported as that base."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from packing.core.errors import PackingError
from packing.engine.loading.build import BuiltModel
from packing.engine.loading.initial_weights import InitialWeights
from packing.exporting.base_files import BaseFiles
from packing.exporting.config_files import make_config_files
from packing.exporting.layout import BaseTensors, Layout, survey_base
from packing.exporting.model_folder import BASE_TENSORS, UNLOADED, make_skeleton
from packing.exporting.proof import (
    Mismatch,
    Sample,
    check_model_fits,
    check_names_and_shapes,
    check_values,
    sample_model,
)
from packing.model.agreement import first_reason, own_rank
from packing.tokenization.model_source import ModelSource

Log = Callable[[str], Any]


@dataclass(frozen=True)
class Mirror:
    """What every checkpoint holds for the sake of its export. Only the first rank has any of it."""

    files: dict[str, bytes] = field(default_factory=dict)  # by their names in the folder `PRETRAINED`
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by their names in the checkpoint


def mirror_base(built: BuiltModel, weights: InitialWeights, log: Log) -> Mirror:
    """Check that an export of the untrained model would be its base, and collect what that export needs.

    `built` was made from `weights`. Every rank calls it, and all raise if the check fails.
    """
    samples = sample_model(built.packed.model, has_trained=bool(weights.adapter_folder))
    mirror = Mirror()
    failure = None
    if own_rank() == 0:
        try:
            mirror = _check_and_collect(built, weights, samples, log)
        except Mismatch as mismatch:
            name = weights.blueprint.source.name
            failure = f"model.name: the export check failed for {name}: {mismatch}."
    if failure := first_reason(failure, agree=True):
        raise PackingError(failure)
    return mirror


def _check_and_collect(built: BuiltModel, weights: InitialWeights, samples: dict[str, Sample], log: Log) -> Mirror:
    source = weights.blueprint.source
    files = make_config_files(built.packed.model, source)
    skeleton = make_skeleton(files, source, untied=built.untied)
    if weights.from_scratch:
        tensors = _names_to_borrow(source, skeleton)
        check_model_fits(Layout.for_export(skeleton, tensors.loaded), samples)
        return Mirror(files | {BASE_TENSORS: tensors.to_json()})

    base = BaseFiles(source)
    tensors = survey_base(base, skeleton, built.untied)
    files[BASE_TENSORS] = tensors.to_json()
    layout = Layout.for_export(skeleton, tensors.loaded)
    check_model_fits(layout, samples)
    if tensors.loaded:
        if source.score_head:  # a new score layer has nothing to lead back to
            layout = Layout(skeleton, tensors.loaded)
        check_names_and_shapes(layout, base, tensors)
        check_values(layout, samples, base, built.fresh_tokens)
        log(f"Export check passed: the export will have the base model's {len(tensors.loaded):,} tensors.")
    if tensors.unloaded:
        log(
            f"transformers does not load {len(tensors.unloaded):,} more, such as {min(tensors.unloaded)}. "
            "They do not train, and are exported as they are."
        )
    if weights.blueprint.adapter:  # a merge needs the base anyway
        return Mirror(files)
    return Mirror(files, {UNLOADED + name: tensors.read_unloaded(base, name) for name in tensors.unloaded})


def _names_to_borrow(source: ModelSource, skeleton: PreTrainedModel) -> BaseTensors:
    """For a model that starts from scratch, list the weights in its folder if they fit it. None are downloaded."""
    if not os.path.isabs(source.name):
        return BaseTensors()
    try:
        base = BaseFiles(source)
        tensors = BaseTensors(loaded=survey_base(base, skeleton, untied=False).loaded)
        check_names_and_shapes(Layout.for_export(skeleton, tensors.loaded), base, tensors)
    except Exception:  # the run does not need these files, so they may be anything: another size's, or git-lfs pointers
        return BaseTensors()
    return tensors
