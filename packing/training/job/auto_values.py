"""Giving a config the values that follow from its data, its objective and the run that it goes on with."""

from typing import Any

from packing.checkpoint.record import Record
from packing.config.data import USUAL_SEQ_LEN
from packing.config.schema import Config
from packing.core.user_code import load_user_function
from packing.objectives import objective_class
from packing.objectives.base import Objective
from packing.stream.fingerprint import Fingerprint
from packing.stream.spec import StreamSpec


def with_step_size(config: Config, spec: StreamSpec, begun: Fingerprint | None = None) -> Config:
    """Fill in the stream's `data.seq_len`, and the `train.packs_per_step` that goes with it if that is not given.

    Where `auto` has chosen longer packs than usual, a step has fewer. Otherwise one long row would multiply the batch
    size, and divide the number of updates. `begun` is of the stream that this one goes on with.
    """
    seq_len = spec.packing.seq_len
    train = config.train
    if "packs_per_step" not in train.model_fields_set and config.data.seq_len == "auto":
        packs = max(train.packs_per_step * USUAL_SEQ_LEN // max(seq_len, USUAL_SEQ_LEN), 1)
        if begun and begun.keys["data.seq_len"] == seq_len and isinstance(begun.keys["train.packs_per_step"], int):
            packs = begun.keys["train.packs_per_step"]
        config = _updated(config, "train", packs_per_step=packs)
    return _updated(config, "data", seq_len=seq_len)


def resolve_auto(config: Config, spec: StreamSpec, earlier: Record | None = None, resumes: bool = False) -> Config:
    """Return the config that a run trains with, and that its resolved.yaml shows.

    `earlier` is the record of the run's own checkpoint if it `resumes`, and else that of a branch's parent.
    """
    config = with_step_size(config, spec, earlier.stream if earlier else None)
    config.check_against_seq_len()
    config = _with_settled_groups(config, spec)
    if config.train.lr_is_auto:
        config = _updated(config, "train", lr=_choose_learning_rate(config, earlier, resumes))
    if earlier and resumes and "checkpoint_every_s" not in config.run.model_fields_set:
        config = _updated(config, "run", checkpoint_every_s=earlier.settings.run.checkpoint_every_s)
    return config


def _with_settled_groups(config: Config, spec: StreamSpec) -> Config:
    """Put `none` in place of `group_by: auto` for each source whose rows are not grouped."""
    pairs = zip(config.data.sources, spec.sources, strict=True)
    entries = [entry.model_copy(update={"group_by": source.group_by}) for entry, source in pairs]
    return _updated(config, "data", sources=entries)


def _choose_learning_rate(config: Config, earlier: Record | None, resumes: bool) -> float:
    if earlier:
        train_before = earlier.config["train"]
        if resumes or train_before["objective"] == config.saved()["train"]["objective"]:
            return train_before["lr"]

    given = config.train.objective
    if isinstance(given, str) and ":" in given:
        given = load_user_function(given, "objective")
    rates = (objective_class(given) or Objective).learning_rates
    from_scratch = config.model.from_scratch and not earlier  # a branch begins with trained weights
    return rates.choose(lora=bool(config.model.lora), from_scratch=from_scratch)


def _updated(config: Config, section: str, **values: Any) -> Config:
    return config.model_copy(update={section: getattr(config, section).model_copy(update=values)})
