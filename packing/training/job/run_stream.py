"""A run's stream and where in it the run begins: anew, from its own checkpoint, or as a branch of another run."""

from dataclasses import dataclass, replace

from packing.checkpoint import folders as checkpoints
from packing.checkpoint.changes import load_base, refuse_another_model
from packing.checkpoint.folders import Checkpoint
from packing.config.loading import read_config
from packing.config.schema import Config
from packing.core.console import warn
from packing.core.errors import PackingError
from packing.core.stages import value_at
from packing.storage.location import Location
from packing.stream.branch import (
    branch_cursor,
    find_begun_rows,
    find_bookmarks,
    parents_of,
    replaced_images_at,
    skip_steps,
    with_passes_ahead,
)
from packing.stream.cursor import Cursor
from packing.stream.fingerprint import (
    Fingerprint,
    differences,
    keep_rates,
    pin_sources,
    row_differences,
    source_fingerprint,
)
from packing.stream.read.opening import open_sources
from packing.stream.read.source import Source
from packing.stream.spec import StreamSpec
from packing.stream.startup import make_spec, settle_row_reading
from packing.tokenization.pretrained import Pretrained
from packing.training.job.auto_values import with_step_size


@dataclass(frozen=True)
class RunStream:
    spec: StreamSpec
    start: Cursor  # where the run or the branch began
    pretrained: Pretrained  # the base model's config and tokenizer, which the stream was made with
    parent: Checkpoint | None = None  # set for a branch that has no checkpoint of its own yet
    differs_from_parent: bool = False  # that branch reads another stream than its parent did


def open_run_stream(config: Config, sources: tuple[Source, ...], latest: Checkpoint | None) -> RunStream:
    """Make the run's stream. `latest` is the run's own newest checkpoint. Refuses a config that does not fit it."""
    if latest:
        return _resume(config, sources, latest)
    if config.run.branch_from:
        return _branch(config, sources, checkpoints.named(config.run.branch_from, "run.branch_from"))
    pretrained = load_base(config, None)
    spec = make_spec(config.data, sources, pretrained)
    return RunStream(spec, spec.start(with_step_size(config, spec).train), pretrained)


def _resume(config: Config, sources: tuple[Source, ...], latest: Checkpoint) -> RunStream:
    pretrained = load_base(config, latest)
    refuse_another_model(config, pretrained.source, latest, branch=False)
    stored = latest.record.stream
    spec = keep_rates(stored, make_spec(config.data, sources, pretrained, stored.conventions))
    config = with_step_size(config, spec, stored)

    changes = differences(stored, spec, config.train)
    for index, (was, source) in enumerate(zip(stored.sources, sources, strict=False)):
        if was.name != source.name:
            changes.append(f"data.sources.{index}.name was {was.name} and is now {source.name}")
    changes = changes or replaced_images_at(spec, latest.cursor)
    if changes:
        folder = Location.of(config.run.dir)
        raise PackingError(
            f"The run in {folder} cannot resume, because its stream has changed: {'; '.join(changes)}. "
            f"To change it on purpose, give another run.dir and {_way_to_go_on(config, spec, stored, folder)}."
        )
    return RunStream(spec, find_bookmarks(latest.record.origin, spec), pretrained)


def _way_to_go_on(config: Config, spec: StreamSpec, stored: Fingerprint, folder: Location) -> str:
    """Advise a branch only where `_branch` would accept one."""
    if _changed_order_keys(config, stored) or stored.tokenizer != spec.tokenizer.digest:
        return f"set model.name={folder}, which takes only the weights"
    advice = f"set run.branch_from={folder}"
    now = {source.name: source_fingerprint(source) for source in spec.sources}
    for was in stored.sources:
        if was.name in now and row_differences(was, now[was.name]):
            advice += f", and give the source '{was.name}' another `name`, so that it is read from its beginning"
    return advice


def _changed_order_keys(config: Config, stored: Fingerprint) -> list[str]:
    """Return those keys of `data` that have changed, and without which a place in the data means nothing."""
    return [key for key in ("seed", "shuffle", "holdout") if stored.keys[f"data.{key}"] != getattr(config.data, key)]


def _branch(config: Config, sources: tuple[Source, ...], parent: Checkpoint) -> RunStream:
    pretrained = load_base(config, parent)
    refuse_another_model(config, pretrained.source, parent, branch=True)
    stored = parent.record.stream
    if changed := _changed_order_keys(config, stored):
        raise PackingError(f"A branch cannot change data.{changed[0]}: it would lose its place in the data.")

    sources = settle_row_reading(config.data, sources, pretrained, stored.conventions).sources
    parent_names = [source.name for source in stored.sources]
    parents = parents_of(sources, stored.sources)
    sources = _inherit_names(sources, parent_names, parents)
    # By their index in the parent's stream:
    kept_sources = {index: source for source, index in zip(sources, parents, strict=True) if index is not None}
    reasons = [
        f"in '{source.name}', {reason}"
        for index, source in kept_sources.items()
        for reason in row_differences(stored.sources[index], source_fingerprint(source))
    ]
    _refuse_lost_place(parent, reasons)

    conventions = stored.conventions
    if None in parents:  # a new source may need another length
        conventions = replace(conventions, auto_seq_len=None)
    spec = make_spec(config.data, sources, pretrained, conventions)
    config = with_step_size(config, spec, stored)
    if stored.tokenizer != spec.tokenizer.digest:
        _refuse_lost_place(parent, ["the tokenizer differs (model.tokenizer, model.add_tokens, model.eos_token)"])

    if config.run.skip_steps:
        cursor = _skip_parents_steps(config, kept_sources, parent)
    else:
        cursor = find_bookmarks(parent.cursor, spec, kept_sources)

    # A branch that changes nothing in the stream goes on with the very batches that its parent would have had.
    parents_spec = keep_rates(stored, spec)
    has_same_names = [source.name for source in sources] == parent_names
    if has_same_names and not (
        differences(stored, parents_spec, config.train) or replaced_images_at(parents_spec, cursor)
    ):
        start = with_passes_ahead(parents_spec, find_begun_rows(parents_spec, cursor))
        return RunStream(parents_spec, start, pretrained, parent)

    if cursor.begun is None:
        cursor = _find_parents_begun_rows(config, kept_sources, parent, cursor)
    unpacked_steps_left = max(config.train.unpacked_steps - cursor.step, 0)
    singles = unpacked_steps_left * value_at(config.train.packs_per_step, 0)
    start = branch_cursor(spec, cursor, parent_names, parents, singles)
    return RunStream(spec, start, pretrained, parent, differs_from_parent=True)


def _inherit_names(
    sources: tuple[Source, ...], parent_names: list[str], parents: list[int | None]
) -> tuple[Source, ...]:
    """Give each source that the config does not name the name that it had in the parent, if that is free."""
    taken = {source.name for source in sources}
    renamed = []
    for source, index in zip(sources, parents, strict=True):
        if index is not None and not source.config.name and parent_names[index] not in taken:
            source = replace(source, name=parent_names[index])
        renamed.append(source)
    return tuple(renamed)


def _skip_parents_steps(config: Config, kept_sources: dict[int, Source], parent: Checkpoint) -> Cursor:
    """Return the parent's cursor, moved on by run.skip_steps steps of the parent's own stream."""
    spec = _parents_stream(config, kept_sources, parent, needed_by="run.skip_steps")
    cursor = find_bookmarks(parent.cursor, spec)
    return skip_steps(spec, cursor, parent.record.settings.train.packs_per_step, config.run.skip_steps)


def _find_parents_begun_rows(
    config: Config, kept_sources: dict[int, Source], parent: Checkpoint, cursor: Cursor
) -> Cursor:
    """Find the rows that the parent had only begun, by packing its block again. If that fails, no token is lost."""
    reason = "Its rows are no longer read in the same blocks."
    try:
        cursor = find_begun_rows(_parents_stream(config, kept_sources, parent, needed_by="Finding them"), cursor)
    except PackingError as error:
        reason = str(error)
    if cursor.begun is None:
        warn(f"The branch repeats up to a block of rows, since its parent's finished ones are not known. {reason}")
    return cursor


def _parents_stream(config: Config, kept_sources: dict[int, Source], parent: Checkpoint, needed_by: str) -> StreamSpec:
    """Make the parent's own stream. Its files may have moved, so this takes the branch's copy of each kept source."""
    record = parent.record
    saved_data = record.config["data"] | {"cache_dir": config.data.cache_dir}
    parent_config = read_config(record.config | {"model": config.model, "data": saved_data})
    data = pin_sources(parent_config.data, record.stream, record.revisions)
    conventions = record.stream.conventions

    sources: list[Source] = []
    for index, entry in enumerate(data.sources):
        if index in kept_sources:
            source = kept_sources[index]
            as_mixed_then = source.config.model_copy(update={"weight": entry.weight, "max_epochs": entry.max_epochs})
            sources.append(replace(source, name=entry.name or "", config=as_mixed_then))
            continue
        try:
            sources += open_sources(data, [entry], conventions=conventions)
        except PackingError as error:
            raise PackingError(f"{error} {needed_by} needs the sources that the branch drops, too.") from None

    spec = make_spec(data, tuple(sources), load_base(parent_config, parent), conventions)
    spec = keep_rates(record.stream, spec)
    _refuse_lost_place(parent, differences(record.stream, spec, parent_config.train))
    return spec


def _refuse_lost_place(parent: Checkpoint, reasons: list[str]) -> None:
    if reasons:
        raise PackingError(
            f"The place of {parent.folder} in its data cannot be found, because {'; '.join(reasons)}. "
            "To add data, add it as a source with another name."
        )
