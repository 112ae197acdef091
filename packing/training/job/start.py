"""Making a run's job on the driver, from the config and from what the run's folder holds."""

from dataclasses import asdict, replace

from packing.checkpoint import folders as checkpoints
from packing.checkpoint.folders import Checkpoint
from packing.checkpoint.limits import limit_reached
from packing.checkpoint.run_folder import EVALUATION, INDEX
from packing.config.schema import Config
from packing.core.console import notice
from packing.core.errors import PackingError
from packing.formats.chat.template import Templates, with_default_system_prompt
from packing.model.weights.adapter_settings import Adapter
from packing.model.weights.towers import VISION_PARTS
from packing.storage.location import Location
from packing.stream.batching.cost import Cost
from packing.stream.evaluation import EvaluationSet, block_bytes_for
from packing.stream.fingerprint import pin_sources
from packing.stream.read.opening import evaluation_sources, open_sources
from packing.stream.read.source import Source
from packing.stream.settings import NEW_STREAM, Conventions
from packing.stream.spec import StreamSpec
from packing.stream.startup import make_spec
from packing.tokenization.pretrained import Pretrained
from packing.tokenization.processor import write_options_into
from packing.training.job.auto_values import resolve_auto
from packing.training.job.dropout import dropout_warning
from packing.training.job.initial_model import keep_initial_model, with_initial_model
from packing.training.job.job import Job, JobModel
from packing.training.job.lora import choose_adapter, with_adapter_spelt_out, with_named_targets
from packing.training.job.reference import refuse_partly_scored
from packing.training.job.revisions import pin_evaluation, with_revisions_as_asked
from packing.training.job.run_stream import RunStream, open_run_stream
from packing.training.job.schedule import Schedule, continue_schedule, describe_schedule_change, make_schedule
from packing.training.job.teacher import find_teacher


def as_begun(config: Config, latest: Checkpoint | None) -> Config:
    """Resolve `data.packing: auto` as the run did when it began. `latest` is the run's newest checkpoint."""
    return config.model_copy(update={"data": _conventions_of(config, latest).resolve_packing(config.data)})


def _conventions_of(config: Config, latest: Checkpoint | None) -> Conventions:
    earlier = latest
    if not latest and config.run.branch_from:
        earlier = checkpoints.named(config.run.branch_from, "run.branch_from", by_content=False)
    if earlier is None:
        return NEW_STREAM
    if earlier.record.is_of_own_loop:
        raise PackingError(
            f"{earlier.run_folder} was saved by packing.Engine, so it has no place in the data to go on from. "
            "Export it with `packing export`, and give that as model.name."
        )
    return earlier.record.stream.conventions


def open_run_sources(config: Config, latest: Checkpoint | None) -> tuple[Source, ...]:
    """Open the run's sources. A resumed run keeps the hub commits that it began with, and its sources' names."""
    data = config.data
    if latest:
        data = pin_sources(data, latest.record.stream, latest.record.revisions)
        data = pin_evaluation(data, latest.record)  # its files are left out of the sources
    return open_sources(data, index=Location.of(config.run.dir) / INDEX, conventions=_conventions_of(config, latest))


def make_job(config: Config, sources: tuple[Source, ...], latest: Checkpoint | None, index: bool = True) -> Job:
    """Make the job of a new run, a resumed one or a branch.

    `sources` come from `open_run_sources`. With `index`, the run's folder keeps an index of the evaluation's files,
    and a copy of any earlier run's model that it starts from. Without, nothing is written there.
    """
    if index:
        config = keep_initial_model(config, resumes=bool(latest))
    else:
        config = with_initial_model(config, needs_weights=True)
    if latest:
        config = with_revisions_as_asked(config, latest.record)
    config = as_begun(config, latest)
    stream = open_run_stream(config, sources, latest)
    earlier = latest or stream.parent
    config = resolve_auto(config, stream.spec, earlier.record if earlier else None, resumes=bool(latest))
    if stream.parent:
        notice(f"Branching from {stream.parent.folder}")
        if limit := limit_reached(config.train, stream.start):
            raise PackingError(
                f"The branch would have no step: its parent has already reached {limit}. Raise the limit."
            )

    if earlier:
        schedule = _go_on_from(earlier, config, stream)
    else:
        schedule = make_schedule(config.train, stream.spec, stream.start)
    evaluation_set = _make_evaluation_set(config, sources, stream, latest, index)
    refuse_partly_scored(config, stream.spec, evaluation_set.spec if evaluation_set else None)
    cost = cost_of(config, stream.pretrained, stream.spec)

    processor = stream.spec.processor
    if not processor and evaluation_set:
        processor = evaluation_set.spec.processor
    if config.data.processor_kwargs and not processor:
        raise PackingError("data.processor_kwargs is for images, and the data has none.")

    adapter = choose_adapter(config, earlier.record.model.adapter if earlier else None)
    if adapter and not earlier:
        adapter = with_named_targets(adapter, stream.pretrained.source)
    if adapter:
        config = with_adapter_spelt_out(config, adapter)
    model = describe_model(config, stream.pretrained, stream.spec.templates, adapter)
    if processor:
        model = replace(model, processor_files=write_options_into(model.processor_files, processor))

    return Job(
        config=config,
        saved_config=config.saved(),
        model=model,
        spec=stream.spec,
        evaluation_set=evaluation_set,
        cost=cost,
        schedule=schedule,
        folder=Location.of(config.run.dir),
        start=stream.start,
        parent=stream.parent,
        differs_from_parent=stream.differs_from_parent,
        dropout_warning=dropout_warning(config, stream.pretrained.config, stream.spec),
        teacher=find_teacher(config, stream.pretrained, processor, latest=latest, for_workers=index),
    )


def describe_model(config: Config, pretrained: Pretrained, templates: Templates, adapter: Adapter | None) -> JobModel:
    """Describe the model, with the chat template that its exports get. `templates` are those that the rows use."""
    template = None
    if system_prompt := config.data.system_prompt:
        template = with_default_system_prompt(pretrained.tokenizer.chat_template, templates, system_prompt)
    if template:
        pretrained = pretrained.with_chat_template(template)
    own_template = bool(config.data.chat_template or template)
    return JobModel.of(pretrained, own_template=own_template, adapter=asdict(adapter) if adapter else None)


def _go_on_from(checkpoint: Checkpoint, config: Config, stream: RunStream) -> Schedule:
    """Continue the checkpoint's schedule, and tell the user what will not go on as it would have."""
    record = checkpoint.record
    schedule = continue_schedule(
        config.train,
        stream.spec,
        stream.start,
        record,
        branch=stream.parent is not None,
        same_stream=not stream.differs_from_parent,
    )
    if not limit_reached(config.train, record.cursor):
        for text in record.notices:
            notice(text)
        if change := describe_schedule_change(record, schedule):
            notice(change)
    return schedule


def cost_of(config: Config, pretrained: Pretrained, spec: StreamSpec) -> Cost:
    """Make the model of a step's FLOPs. Refuses to train a vision part on data that has no images."""
    for part in VISION_PARTS:
        setting = getattr(config.model, part)
        if setting != "frozen" and not spec.processor:
            raise PackingError(f"model.{part}={setting} needs images, and data.sources has none.")
    return Cost.from_model_config(pretrained.config, config.model.vision_tower != "frozen")


def _make_evaluation_set(
    config: Config, training_sources: tuple[Source, ...], stream: RunStream, latest: Checkpoint | None, index: bool
) -> EvaluationSet | None:
    data = pin_evaluation(config.data, latest.record) if latest else config.data
    train = config.train
    folder = Location.of(config.run.dir)
    sources = evaluation_sources(data, training_sources, folder / INDEX if index else None, stream.spec.conventions)
    if not sources:
        return None
    if data.holdout:
        wanted_tokens = train.eval_steps * train.most_packs * data.seq_len if train.eval_steps else None
        data = data.model_copy(update={"block_bytes": block_bytes_for(data.block_bytes, wanted_tokens)})
    spec = make_spec(data, sources, stream.pretrained, stream.spec.conventions)
    return EvaluationSet.of(spec, train.most_packs, train.eval_steps, folder / EVALUATION)
