"""The job of `packing.Engine`, made from a config that has no sources, and the objective of each of its calls."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from packing.checkpoint.record import History, ModelRecord, Record, ScheduleRecord
from packing.config.data import USUAL_SEQ_LEN
from packing.config.objective_options import fit_to_objective, option_keys
from packing.config.schema import Config
from packing.core.console import notice
from packing.core.errors import PackingError
from packing.core.pack_limits import PackLimits
from packing.core.tokens import LONGEST_AUTO_SEQ_LEN
from packing.core.user_code import LiveFunction, UserFunction, load_user_function
from packing.formats import FORMATS
from packing.model.isolation.probe import longest_plain_document
from packing.model.weights.towers import VISION_PARTS
from packing.objectives import OBJECTIVES, make_objective, objective_class
from packing.objectives.base import Objective
from packing.stream.batching.cost import Cost
from packing.stream.cursor import Cursor
from packing.stream.fingerprint import Fingerprint
from packing.stream.settings import NEW_STREAM
from packing.stream.startup import RowReading, settle_row_reading, tokens_of_any_rows
from packing.tokenization.pretrained import Pretrained, load_pretrained
from packing.tokenization.processor import Processor, load_processor, takes_images, write_options_into
from packing.training.job.job import DataTraits, EngineJob
from packing.training.job.lora import choose_adapter
from packing.training.job.start import describe_model
from packing.training.job.teacher import find_teacher

# With no sample to go by, the planner is told of rows as RL has them: several answers to each long prompt.
_ASSUMED_SHARE = 0.5
_ASSUMED_DIVISION_COSTS = (1.3, 1.1, 1.0)

# The keys that only a stream, or the loop of `packing train`, has a use for.
_KEYS_OF_A_RUN = {
    "data": "holdout packing cache_dir block_bytes shuffle shuffle_groups actors",
    "train": "epochs max_steps max_tokens schedule warmup rewarmup decay min_lr_ratio unpacked_steps max_skipped_steps "
    "skip_spikes eval_every eval_steps eval_on_start eval_samples early_stopping callbacks profile",
    "run": "checkpoint_every checkpoint_every_s keep_checkpoints keep_every keep_best trackers export_every "
    "max_failures branch_from skip_steps name",
}


@dataclass(frozen=True)
class ObjectiveRecipe:
    """What an objective is made from. Unlike the objective itself, it reaches a worker with the user's code."""

    given: str | UserFunction
    options: dict[str, Any] = field(default_factory=dict)
    reference_in_rows: bool = False

    def make(self) -> Objective:
        objective = make_objective(self.given, self.options)
        return replace(objective, reference_in_rows=True) if self.reference_in_rows else objective

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.given, str)


class Objectives:
    """Finds a call's objective. Each takes those options of the config that it has, whatever train.objective is."""

    def __init__(self, config: Config) -> None:
        """`config` comes from `read_config`, so its options are the user's, without any defaults."""
        no_files = config.data.model_copy(update={"sources": [], "eval": []})
        self._config = config.model_copy(update={"data": no_files}).with_code_loaded()
        self._named: dict[str, ObjectiveRecipe] = {}

    def fitted_config(self, given: str | UserFunction | None = None, **options: Any) -> Config:
        """Return the config as `packing train` would have it for this objective, or else for train.objective."""
        train = self._config.train.model_copy(update={"objective": given or self._config.train.objective})
        kind = objective_class(train.objective)
        own_keys = option_keys({"": kind}) if kind else []
        of_others = set(option_keys(OBJECTIVES)) - set(own_keys)
        if given and given != self._config.train.objective:
            of_others |= {f"train.{name}" for name in train.objective_options} - set(own_keys)
        assert train.model_extra is not None
        for key in of_others:
            train.model_extra.pop(key.removeprefix("train."), None)
        train.model_extra.update(options)
        return fit_to_objective(self._config.model_copy(update={"train": train}), kind, OBJECTIVES)

    def recipe(self, given: str | Callable[..., Any] | None, options: Mapping[str, Any]) -> ObjectiveRecipe:
        """`given` is a name, "module:function", a function or a class. `options` replace the config's."""
        if callable(given):
            return self._recipe(LiveFunction(given), options)
        if given is not None and not isinstance(given, str):
            raise PackingError(f"`objective` should be a name or a function, not {type(given).__name__}.")
        key = repr((given, sorted(options.items())))
        if key not in self._named:
            if len(self._named) > len(OBJECTIVES):  # an option may follow a schedule
                self._named.clear()
            code = load_user_function(given, "objective") if given and ":" in given else given
            self._named[key] = self._recipe(code, options)
        return self._named[key]

    def _recipe(self, given: str | UserFunction | None, options: Mapping[str, Any]) -> ObjectiveRecipe:
        train = self.fitted_config(given, **options).train
        return ObjectiveRecipe(train.objective, train.objective_options)

    def planned_config(self) -> Config:
        """Return the config that the workers start with. Given a teacher, they load it whatever train.objective is."""
        config = self.fitted_config()
        if "teacher" not in config.train.objective_options and self._config.train.objective_options.get("teacher"):
            return self.fitted_config("distill")
        return config


@dataclass(frozen=True, kw_only=True)
class OwnLoopJob(EngineJob):
    """Its config has the objective that memory is planned for."""

    assumed: DataTraits

    @property
    def traits(self) -> DataTraits:
        return self.assumed

    @property
    def longest_row(self) -> int:
        return self.assumed.tolerated_len or self.config.data.seq_len

    def learning_rate(self, objective: Objective) -> float:
        """Return train.lr, or what `auto` stands for with this objective."""
        if not self.config.train.lr_is_auto:
            return self.config.train.lr
        model = self.config.model
        return objective.learning_rates.choose(lora=bool(model.lora), from_scratch=model.from_scratch)

    def for_workers(self, workers: int) -> "OwnLoopJob":
        """Let the planner give each worker micro-batches as large as it would give one. One has nothing to shard."""
        train = self.config.train
        changes: dict[str, Any] = {}
        if "packs_per_step" not in train.model_fields_set:
            changes["packs_per_step"] = train.most_packs * max(workers // train.sequence_parallel, 1)
        if workers == 1:
            changes |= {"sharding": "ddp", "shard_group": None}
        return replace(self, config=self.config.model_copy(update={"train": train.model_copy(update=changes)}))

    def record(self, cursor: Cursor, model: ModelRecord) -> Record:
        """Make the record of a save. It is a checkpoint's, of a stream with no sources."""
        no_stream = Fingerprint(
            keys={},
            conventions=NEW_STREAM,
            tokenizer="",
            template="",
            processor=None,
            turn_ends=None,
            sources=(),
            rates=None,
        )
        return Record(
            cursor=cursor,
            origin=Cursor(),
            stream=no_stream,
            history=History(),
            schedule=ScheduleRecord(steps=0, warmup=0, next_rate=0),
            model=model,
            config=self.saved_config,
        )


def make_own_loop_job(config: Config, *, for_ray: bool) -> tuple[OwnLoopJob, Pretrained, RowReading]:
    """Make the job, and settle how rows are read. `config` is `Objectives.planned_config`."""
    _announce_unused_keys(config)
    pretrained = load_pretrained(config)
    tolerated_len = None
    seq_len = config.data.seq_len
    if seq_len == "auto":
        plain_len = longest_plain_document(pretrained.config.get_text_config())
        tolerated_len = int(min(pretrained.position_limit or LONGEST_AUTO_SEQ_LEN, LONGEST_AUTO_SEQ_LEN, plain_len))
        forward_tokens = config.train.forward_tokens
        seq_len = min(
            USUAL_SEQ_LEN, tolerated_len, forward_tokens if isinstance(forward_tokens, int) else USUAL_SEQ_LEN
        )
    data = config.data.model_copy(update={"seq_len": seq_len})
    objective = make_objective(config.train.objective, config.train.objective_options)
    train = config.train
    if train.lr_is_auto:
        rates = objective.learning_rates
        train = train.with_auto_lr(rates.choose(lora=bool(config.model.lora), from_scratch=config.model.from_scratch))
    config = config.model_copy(update={"data": data, "train": train})

    processor = _find_processor(config, pretrained)
    reading = settle_row_reading(data, (), pretrained, NEW_STREAM, processor)
    used_tokens, stop_tokens = tokens_of_any_rows(reading)
    model = describe_model(config, pretrained, reading.templates, choose_adapter(config))
    if processor:
        model = replace(model, processor_files=write_options_into(model.processor_files, processor))
    has_pairs = any(row_format.cuts_pairs for row_format in FORMATS if row_format.name == objective.source_format)
    job = OwnLoopJob(
        config=config,
        saved_config=config.saved(),
        model=model,
        cost=Cost.from_model_config(pretrained.config, config.model.vision_tower != "frozen"),
        teacher=find_teacher(config, pretrained, processor, for_workers=for_ray),
        assumed=DataTraits(
            added_tokens=reading.tokenizer.added,
            used_tokens=used_tokens,
            stop_tokens=stop_tokens,
            shared=_ASSUMED_SHARE,
            images=processor.setup if processor else None,
            limits=PackLimits(has_pairs=has_pairs, has_groups=True, division_costs=_ASSUMED_DIVISION_COSTS),
            tolerated_len=tolerated_len,
        ),
    )
    return job, pretrained, reading


def _find_processor(config: Config, pretrained: Pretrained) -> Processor | None:
    """Any call may bring images, so load the processor of a model that takes them. Without one, it takes only text."""
    keys_for_images = [f"model.{part}" for part in VISION_PARTS if getattr(config.model, part) != "frozen"]
    if config.data.processor_kwargs:
        keys_for_images.append("data.processor_kwargs")
    if not takes_images(pretrained.config):
        if keys_for_images:
            raise PackingError(f"{keys_for_images[0]} is for images, and {config.model.name} takes none.")
        return None
    try:
        return load_processor(pretrained, config.data.processor_kwargs)
    except PackingError as error:
        if keys_for_images:
            raise
        notice(f"This engine takes no images. {error}")
        return None


def _announce_unused_keys(config: Config) -> None:
    unused = []
    for name, keys in _KEYS_OF_A_RUN.items():
        section = getattr(config, name)
        fields = type(section).model_fields
        unused += [f"{name}.{key}" for key in keys.split() if getattr(section, key) != fields[key].default]
    if unused:
        notice(f"Your loop takes the place of these keys, so they have no effect: {', '.join(unused)}.")
