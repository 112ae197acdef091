"""Where a run starts: anew, from its own checkpoint, or as a branch of another's."""

from dataclasses import replace

from packing.checkpoint import folders as checkpoints
from packing.checkpoint.changes import load_base, refuse_another_model
from packing.checkpoint.folders import Checkpoint
from packing.checkpoint.run_folder import EVALUATION, INDEX
from packing.config.loading import load_config
from packing.config.schema import Config, DataConfig
from packing.core.console import notice
from packing.core.errors import PackingError
from packing.core.stages import value_at
from packing.model.weights.adapter import Adapter
from packing.model.weights.towers import VISION_PARTS
from packing.storage.location import Location
from packing.stream.batching.balance import Cost
from packing.stream.branch import branch_cursor, parents_of, skip_steps
from packing.stream.cursor import Cursor
from packing.stream.evaluation import EvaluationSet, block_bytes_for
from packing.stream.pack.image_sizes import knowing_images
from packing.stream.read.opening import evaluation_sources, open_sources
from packing.stream.read.source import Source
from packing.stream.spec import StreamSpec, differences, pinned, source_differences
from packing.stream.startup import make_spec, with_plan_of
from packing.stream.version1.branch import origin_at
from packing.stream.version1.plan import Origin
from packing.stream.version1.upgrade import upgraded
from packing.tokenization.pretrained import Pretrained
from packing.tokenization.processor import with_options
from packing.training.job import Job, JobModel
from packing.training.schedule import Schedule, limit_reached, make_schedule


def as_begun(config: Config, latest: Checkpoint | None) -> Config:
    """With the stream version of the run, or of its parent."""
    earlier = latest
    if not latest and config.run.branch_from:
        earlier = checkpoints.named(config.run.branch_from, "run.branch_from", by_content=False)
    return config.begun_with(earlier.record["stream"]["version"]) if earlier else config.begun_with()


def open_run_sources(config: Config, latest: Checkpoint | None) -> tuple[Source, ...]:
    """A run keeps the hub commits that it began with, and the names that it gave its sources."""
    data = _pinned(config.data, latest) if latest else as_begun(config, None).data
    return open_sources(data, index=Location.of(config.run.dir) / INDEX)


def _pinned(data: DataConfig, checkpoint: Checkpoint) -> DataConfig:
    revisions = [each["revision"] for each in checkpoint.record["config"]["data"]["sources"]]
    return pinned(data, checkpoint.record["stream"], revisions)


def make_job(config: Config, sources: tuple[Source, ...], latest: Checkpoint | None, index: bool = True) -> Job:
    """`index`: keep that of the evaluation's files in the run's folder."""
    config, folder, upgrades = as_begun(config, latest), Location.of(config.run.dir), {}
    parent = (
        checkpoints.named(config.run.branch_from, "run.branch_from") if config.run.branch_from and not latest else None
    )
    pretrained = load_base(config, latest or parent)
    if earlier := latest or parent:
        refuse_another_model(config, pretrained.source, earlier, branch=not latest)
    if latest:
        spec, start = _resumed(config, sources, pretrained, latest)
        if not limit_reached(config.train, latest.cursor) and spec.config.version == 1:
            upgrades = _upgrades(spec, folder, latest)
    elif parent:
        spec, start = _branch(config, sources, pretrained, parent)
        notice(f"Branching from {parent.folder}")
        if limit := limit_reached(config.train, start):
            raise PackingError(
                f"The branch would have no step: its parent has already reached {limit}. Raise the limit."
            )
    else:
        spec = make_spec(config.data, sources, pretrained)
        start = spec.start(config.train)
    schedule, evaluation = (
        _schedule(config, spec, start, earlier, not latest),
        _evaluation(config, sources, pretrained, index),
    )
    cost, processor = cost_of(config, pretrained, spec), spec.processor or (evaluation and evaluation.spec.processor)
    if config.data.processor_kwargs and not processor:
        raise PackingError("data.processor_kwargs is for images, and the data has none.")
    adapter = Adapter.of(config, earlier.record["model"] if earlier else None)
    model = JobModel.of(pretrained, bool(config.data.chat_template), adapter.to_json() if adapter else None)
    model = replace(model, processor_files=with_options(model.processor_files, processor)) if processor else model
    return Job(config, config.saved(), model, spec, evaluation, cost, schedule, folder, start, parent, upgrades)


def cost_of(config: Config, pretrained: Pretrained, spec: StreamSpec) -> Cost:
    for key in (key for key in VISION_PARTS if getattr(config.model, key) != "frozen" and not spec.processor):
        raise PackingError(f"model.{key}={getattr(config.model, key)} needs images, and data.sources has none.")
    return Cost.of_model(pretrained.config, config.model.vision_tower != "frozen")


def _evaluation(
    config: Config, sources: tuple[Source, ...], pretrained: Pretrained, index: bool
) -> EvaluationSet | None:
    data, train, folder = config.data, config.train, Location.of(config.run.dir)
    if not (held := evaluation_sources(data, sources, folder / INDEX if index else None)):
        return None
    if data.holdout and data.version > 1:
        tokens = train.eval_steps and train.eval_steps * train.most_packs * data.seq_len
        data = data.model_copy(update={"block_bytes": block_bytes_for(data.block_bytes, tokens)})
    return EvaluationSet.of(make_spec(data, held, pretrained), train.most_packs, train.eval_steps, folder / EVALUATION)


def _resumed(
    config: Config, sources: tuple[Source, ...], pretrained: Pretrained, latest: Checkpoint
) -> tuple[StreamSpec, Cursor]:
    spec, stream, origin = (
        _stream_of(latest, config.data, sources, pretrained),
        latest.record["stream"],
        latest.record["origin"],
    )
    changed = differences(stream, spec, config.train)
    changed += [
        f"data.sources.{index}.name was {was['name']} and is now {source.name}"
        for index, (was, source) in enumerate(zip(stream["sources"], sources, strict=False))
        if was["name"] != source.name
    ]
    if changed:
        folder = Location.of(config.run.dir)
        raise PackingError(
            f"The run in {folder} cannot resume, because its stream has changed: {'; '.join(changed)}. "
            f"To change it on purpose, give another run.dir and set run.branch_from={folder}."
        )
    return spec, spec.start(config.train) if spec.config.version == 1 else Cursor.from_json(origin)


def _stream_of(
    checkpoint: Checkpoint, data: DataConfig, sources: tuple[Source, ...], pretrained: Pretrained
) -> StreamSpec:
    stream = checkpoint.record["stream"]
    origin = Origin.from_json(checkpoint.record["origin"]) if stream["version"] == 1 else None
    return with_plan_of(stream, make_spec(data.begun_with(stream["version"]), sources, pretrained, origin))


def _upgrades(spec: StreamSpec, folder: Location, latest: Checkpoint) -> dict[str, Cursor]:
    """For the earlier checkpoints too, since the workers may find the latest damaged."""
    cursors = {}
    for checkpoint in checkpoints.whole(folder):
        cursors[checkpoint.folder.name], remark = upgraded(checkpoint.record["stream"], spec, checkpoint.cursor)
        if remark and checkpoint == latest:
            notice(remark)
    return cursors


def _schedule(config: Config, spec: StreamSpec, start: Cursor, earlier: Checkpoint | None, branch: bool) -> Schedule:
    train, by_tokens = config.train, config.data.version > 1 or not isinstance(config.train.packs_per_step, int)
    if earlier is None:
        return make_schedule(train, spec, start, by_tokens)
    saved, was, cursor = earlier.record["schedule"], earlier.record["config"], earlier.cursor
    # A schedule of stream version 1 stays in steps, until a branch makes a step another size.
    resized = (was["train"]["packs_per_step"], was["data"]["seq_len"]) != (train.packs_per_step, config.data.seq_len)
    schedule = make_schedule(train, spec, start, by_tokens or "in_tokens" in saved or (branch and resized))
    schedule = schedule.continued(saved, was["train"], cursor, branch)
    rate = schedule.rate(cursor)
    if (rate != saved["next_rate"] or schedule.steps != saved["steps"]) and not limit_reached(train, cursor):
        notice(
            f"The schedule was {saved['steps']:,} steps long and is now {schedule.steps:,}. "
            f"The learning rate of step {cursor.step + 1:,} changes from {saved['next_rate']:.3g} to {rate:.3g}."
        )
    return schedule


def _branch(
    config: Config, sources: tuple[Source, ...], pretrained: Pretrained, parent: Checkpoint
) -> tuple[StreamSpec, Cursor]:
    stream, cursor, version = parent.record["stream"], parent.cursor, parent.record["stream"]["version"]
    began = {"stream_version": version} | {key: stream["keys"][f"data.{key}"] for key in ("seed", "shuffle", "holdout")}
    for key in (key for key, was in began.items() if was != getattr(config.data, key)):
        raise PackingError(f"A branch cannot change data.{key}: it would lose its place in the data.")
    sources = knowing_images(config.data, sources, pretrained.config)
    names, parents = [each["name"] for each in stream["sources"]], parents_of(sources, stream["sources"])
    sources = _named_as_before(sources, names, parents)
    kept = {at: source for source, at in zip(sources, parents, strict=True) if at is not None}
    _refuse_lost_place(
        parent,
        [f"in '{e.name}', {why}" for at, e in kept.items() for why in source_differences(stream["sources"][at], e)],
    )
    spec = (
        _stream_of(parent, config.data, sources, pretrained)
        if version == 1
        else make_spec(config.data, sources, pretrained)
    )
    if stream["tokenizer"] != spec.tokenizer.digest:
        _refuse_lost_place(parent, ["the tokenizer differs (model.tokenizer, model.add_tokens)"])
    if version == 1 or config.run.skip_steps:
        before, old_spec = _parent_stream(config, kept, parent)
        cursor, remark = upgraded(stream, old_spec, cursor)
        if remark:
            notice(remark)
        cursor = skip_steps(old_spec, cursor, before.train.packs_per_step, config.run.skip_steps)
    same = with_plan_of(stream, spec)
    if [each.name for each in sources] == names and not differences(stream, same, config.train):
        return same, cursor
    if version == 1:
        origin = origin_at(old_spec, cursor)
        remainders = {source.name: origin.remainders[names[at]] for at, source in kept.items()}
        spec = make_spec(spec.config, sources, pretrained, replace(origin, remainders=remainders))
    singles = max(config.train.unpacked_steps - cursor.step, 0) * value_at(config.train.packs_per_step, 0)
    return spec, branch_cursor(spec, cursor, names, parents, singles)


def _named_as_before(sources: tuple[Source, ...], names: list[str], parents: list[int | None]) -> tuple[Source, ...]:
    """A source with no name of its own keeps the one that it had."""
    taken = {source.name for source in sources}
    return tuple(
        source if at is None or source.config.name or names[at] in taken else replace(source, name=names[at])
        for source, at in zip(sources, parents, strict=True)
    )


def _parent_stream(config: Config, kept: dict[int, Source], parent: Checkpoint) -> tuple[Config, StreamSpec]:
    """The parent's stream again, from the branch's copy of each source that it kept."""
    saved = parent.record["config"]
    before = load_config(
        {**saved, "model": config.model, "data": {**saved["data"], "cache_dir": config.data.cache_dir}}
    )
    data, old_sources = _pinned(before.data, parent), []
    for at, entry in enumerate(data.sources):
        if at in kept:
            own = kept[at].config.model_copy(update={"weight": entry.weight, "max_epochs": entry.max_epochs})
            old_sources.append(replace(kept[at], name=entry.name or "", config=own))
            continue
        try:
            old_sources += open_sources(data, [entry])
        except PackingError as error:
            why = "run.skip_steps" if config.run.skip_steps else "A branch under stream version 1"
            raise PackingError(f"{error} {why} needs the sources that it drops, too.") from None
    spec = _stream_of(parent, data, tuple(old_sources), load_base(before, parent))
    _refuse_lost_place(parent, differences(parent.record["stream"], spec, before.train))
    return before, spec


def _refuse_lost_place(parent: Checkpoint, reasons: list[str]) -> None:
    if reasons:
        raise PackingError(
            f"The place of {parent.folder} in its data cannot be found, because {'; '.join(reasons)}. "
            "To add data, add it as a source with another name."
        )
