"""Fitting a config to its objective: the objective's own keys of `train`, and the row format that it needs.

An objective is a dataclass that declares these. The classes are passed in, since this folder lies below theirs.
"""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from packing.config.data import DataConfig
from packing.config.messages import explain_fault, explain_unknown_key
from packing.config.schema import Config
from packing.config.values import Integer, Number, Text
from packing.core.errors import PackingError

ObjectiveTable = Mapping[str, Any]  # the classes, by name


def option_keys(objectives: ObjectiveTable) -> list[str]:
    """List the dotted keys of all objectives' options."""
    return list(dict.fromkeys(f"train.{name}" for kind in objectives.values() for name in _options_of(kind)))


def fit_to_objective(config: Config, kind: Any | None, objectives: ObjectiveTable) -> Config:
    """Validate the objective's options, add their defaults, and give each source the objective's row format.

    `kind` is the objective's class, or None for a plain function. That has no options, and takes rows in any format.
    """
    options = _validated_options(config, kind, objectives)
    train = config.train.model_copy()
    assert train.model_extra is not None
    train.model_extra.clear()
    train.model_extra.update(options)
    data = _with_row_format(config, kind(**options), objectives) if kind else config.data
    if kind and kind.needs_whole_groups:
        data = data.model_copy(update={"whole_groups": True})
    return config.model_copy(update={"train": train, "data": data})


def _options_of(kind: Any) -> dict[str, dataclasses.Field]:
    return {field.name: field for field in dataclasses.fields(kind) if "option" in field.metadata}


def _validated_options(config: Config, kind: Any | None, objectives: ObjectiveTable) -> dict[str, Any]:
    declared = _options_of(kind) if kind else {}
    options = {name: field.default for name, field in declared.items()}
    problems = []
    for name, value in config.train.objective_options.items():
        if name in declared:
            try:
                options[name] = _validate(kind, name, value)
            except ValidationError as error:
                problems.append(explain_fault({**error.errors()[0], "loc": ("train", name)}))
            continue
        owners = {owner: other for owner, other in objectives.items() if name in _options_of(other)}
        if not owners:
            known = [*option_keys(objectives), *(f"train.{option}" for option in declared)]
            problems.append(explain_unknown_key(("train", name), list(dict.fromkeys(known))))
        # Another objective's option may stand at its default, so that one file can serve several objectives.
        elif all(value != _options_of(other)[name].default for other in owners.values()):
            problems.append(f"train.{name} is for train.objective={' or '.join(owners)}, not {config.train.objective}.")
    if problems:
        raise PackingError("\n".join(problems))
    return options


def _validate(kind: Any, name: str, value: Any) -> Any:
    declared_type = typing.get_type_hints(kind)[name]
    checked_types: dict[Any, Any] = {float: Number, float | None: Number | None, int: Integer, str | None: Text | None}
    checked_type: Any = checked_types.get(declared_type, declared_type)
    limits = _options_of(kind)[name].metadata["option"]
    return TypeAdapter(Annotated[checked_type, Field(**limits)]).validate_python(value)


def _with_row_format(config: Config, objective: Any, objectives: ObjectiveTable) -> DataConfig:
    data = config.data
    setting = f"train.objective={config.train.objective}"
    if data.targets == "all" and not objective.may_train_on_prompts:
        raise PackingError(f"data.targets=all cannot be combined with {setting}: it would train on a prompt twice.")

    formats_of_objectives = {other.row_format for other in objectives.values()}
    for source in data.sources + data.eval:
        if objective.source_format:
            fits = source.format in ("auto", objective.source_format, *objective.also_reads)
        else:
            fits = source.format not in formats_of_objectives
        if not fits:
            raise PackingError(f"{setting} cannot train on {source.path}, of format {source.format}.")

    if not objective.source_format:
        return data
    sources = [source.model_copy(update={"format": objective.source_format}) for source in data.sources]
    eval_sources = [source.model_copy(update={"format": objective.source_format}) for source in data.eval]
    return data.model_copy(update={"sources": sources, "eval": eval_sources})
