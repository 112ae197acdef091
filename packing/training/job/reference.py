"""Deciding whether an objective's reference model is held, or its log-probabilities come with the rows."""

from dataclasses import replace

from packing.config.schema import Config
from packing.core.columns import STORED_REFERENCE
from packing.core.errors import PackingError
from packing.objectives import make_objective
from packing.objectives.base import Objective
from packing.stream.spec import StreamSpec


def with_reference_of_rows(objective: Objective, *specs: StreamSpec | None) -> Objective:
    """Have the objective take its reference from the rows, if `score` wrote all of them. Refuses a mix of the two."""
    scored = _paths_with(specs, scores=True)
    if not scored or not objective.needs_reference:
        return objective
    if unscored := _paths_with(specs, scores=False):
        raise PackingError(
            f"{scored[0]} has the reference model's scores, and rows of {unscored[0]} have none. Run `packing score` "
            "on every source, also on those of data.eval, or on none."
        )
    return replace(objective, reference_in_rows=True)


def refuse_partly_scored(config: Config, *specs: StreamSpec | None) -> None:
    """Raise on the driver what `with_reference_of_rows` would raise on the workers."""
    if _paths_with(specs, scores=True):
        train = config.with_code_loaded().train
        with_reference_of_rows(make_objective(train.objective, train.objective_options), *specs)


def _paths_with(specs: tuple[StreamSpec | None, ...], scores: bool) -> list[str]:
    """List the sources in which some file has scores, or those in which some file has none."""
    return [
        source.config.path
        for spec in filter(None, specs)
        for source in spec.sources
        if any((STORED_REFERENCE in file_format.kind.output_columns) == scores for file_format in source.formats)
    ]
