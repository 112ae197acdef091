"""The config tree. docs/config.md describes every key."""

import datetime
import json
import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from packing.core.errors import PackingError
from packing.core.stages import stages_of, value_at
from packing.core.uris import without_secrets
from packing.core.user_code import UserFunction, load_row_function, load_user_function

PREFERENCE = "preference"  # the row format
PREFERENCE_OBJECTIVES = ("dpo", "ipo", "orpo", "simpo")
STREAM_VERSION = 2  # of a new run. It goes up with any change to the packs of a given config.
WHOLE_CHATS = "auto, as in an earlier release"  # data.reasoning under stream version 1: it never splits a chat
_KEYS_OF_OBJECTIVES = {
    "beta": PREFERENCE_OBJECTIVES,
    "label_smoothing": ("dpo", "simpo"),
    "sft_weight": ("dpo", "ipo", "simpo"),
    "simpo_gamma": ("simpo",),
    "z_loss": ("sft",),
}
_SLICE = re.compile(r"([^\[\]]*)\[\s*((?:-?\d+%?)?)\s*:\s*((?:-?\d+%?)?)\s*\]")
_OWN_COLUMNS = {"input_ids", "labels", "seq_lengths", "position_ids", "sources", "files", "rows", "loss_weights"}
_OWN_COLUMNS |= {"ids", "lengths", "marks", "starts", "breaks", "origins", "continues", "rejected", "source_ids"}
_OWN_COLUMNS |= {"images", "image_keys"}


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _whole(value: Any) -> Any:
    """YAML reads 1e12 as text."""
    with suppress(ValueError):
        if isinstance(value, str) and "e" in value.lower():
            return float(value)
    return _not_a_flag(value)


def _staged(one: Any, each: Any) -> PlainValidator:
    """`one` is the type of a lone value, and `each` of those in a schedule."""
    single, pairs = TypeAdapter(one), TypeAdapter(tuple[tuple[Whole, each], ...])

    def validate(value: Any) -> Any:
        scheduled = isinstance(value, list | tuple)
        try:
            found = (pairs if scheduled else single).validate_python(value)
        except ValidationError as error:
            fault = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
            raise ValueError(f"should be a list of [tokens, value]: {fault}" if scheduled else fault) from None
        if scheduled and (not found or found[0][0] or any(a[0] >= b[0] for a, b in pairwise(found))):
            raise ValueError("should be a list of [tokens, value] whose token counts start at 0 and rise")
        return found

    return PlainValidator(validate)


def _pool_size(value: Any) -> Any:
    def counts(*values: Any) -> bool:
        return all(type(count) is int and count >= 1 for count in values)

    if value == "auto" or counts(value):
        return value
    if isinstance(value, list | tuple) and len(value) == 2 and counts(*value) and value[0] <= value[1]:
        return tuple(value)
    raise ValueError("should be auto, a number from 1, or [min, max]")


def _word_or(kind: Any, described: str, *words: str) -> PlainValidator:
    """A union would give one error for each of its members."""
    adapter = TypeAdapter(kind)

    def validate(value: Any) -> Any:
        try:
            return value if value in words else adapter.validate_python(value)
        except ValidationError:
            raise ValueError(f"should be {described} or {' or '.join(words)}") from None

    return PlainValidator(validate)


@dataclass(frozen=True)
class Interval:
    count: int
    unit: str  # "step" or "epoch"

    def __str__(self) -> str:
        return f"{self.count} {self.unit}s"

    def name_at(self, step: int, epoch: int, ends_epoch: bool) -> str | None:
        """A name for this step, if the interval ends with it."""
        if self.unit == "step":
            return f"step-{step:08}" if step % self.count == 0 else None
        return f"epoch-{epoch:04}" if ends_epoch and epoch % self.count == 0 else None


def _interval(value: Any) -> Interval | None:
    match = re.fullmatch(r"([1-9]\d*)?\s*(?:(step|epoch)s?)?", str(value))
    if value is not None and not (match and match[0]):
        raise ValueError("should be a number of steps, or such as '2 epochs'")
    return Interval(int(match[1] or 1), match[2] or "step") if match else None


def _row_function(value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    if callable(value):  # taken with its code at once, so that the config can be sent anywhere
        return load_row_function(value)
    raise ValueError("should be module:function")


def _objective(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if callable(value) or isinstance(value, UserFunction):
        return load_user_function(value, "objective")
    raise ValueError("should be a name, or module:function")


def _free_column(name: str) -> str:
    if name in _OWN_COLUMNS:
        raise ValueError("is the name of one of a pack's own columns")
    return name


def _split_with_slice(split: str) -> str:
    if set(split) & set("[]") and not _SLICE.fullmatch(split):
        raise ValueError("should be a name, with at most one slice, such as train[:1000] or train[10%:20%]")
    return split


def _whole_if_it_is(value: float) -> float:
    return int(value) if value == int(value) else value


def _callbacks(value: Any) -> tuple[Any, ...]:
    given = value if isinstance(value, list | tuple) else [value]
    return tuple(each if isinstance(each, str) else load_user_function(each, "callback") for each in given)


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("should be an encoding that Python knows, such as cp1251") from None
    return name


def _anchored(path: str) -> str:
    """Workers have another working directory."""
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def _path_as_text(value: Any) -> Any:
    return value.__fspath__() if hasattr(value, "__fspath__") else value


Whole = Annotated[int, BeforeValidator(_whole), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_whole), Field(ge=1)]
Amount = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[Amount, Field(gt=0)]
Fraction = Annotated[Amount, Field(le=1)]
Text = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
PoolSize = Annotated[Any, PlainValidator(_pool_size)]  # "auto", N or (min, max)

Packer = Literal["fair", "best_fit", "in_order", "wrap", "none"]
Overlong = Literal["auto", "split", "truncate", "drop", "error"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True)


class LoraConfig(Section):
    rank: Count = 16
    alpha: Positive | None = None
    dropout: Annotated[Amount, Field(lt=1)] = 0.0
    targets: tuple[Text, ...] = ()
    merge: bool = True
    rslora: bool = False
    dora: bool = False
    modules_to_save: tuple[Text, ...] = ()
    init_from: Text | None = None


class ModelConfig(Section):
    name: Text
    tokenizer: Text | None = None
    from_scratch: bool = False
    attention: Literal["auto", "flash4", "flash3", "flash", "torch_varlen", "flex", "sdpa"] = "auto"
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    add_tokens: tuple[Text, ...] = ()
    add_plain_tokens: tuple[Text, ...] = ()
    init_untrained_tokens: bool = False
    revision: Text | None = None
    trust_remote_code: bool = False
    module: Text | None = None
    overrides: dict[str, Any] = {}
    lora: LoraConfig | None = None
    quantize: Literal["nf4"] | None = None
    freeze: tuple[Text, ...] = ()
    vision_tower: Literal["frozen", "full", "lora"] = "frozen"
    projector: Literal["frozen", "full", "lora"] = "frozen"

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        for token in set(self.add_tokens) & set(self.add_plain_tokens):
            raise ValueError(f"{token} is in both add_tokens and add_plain_tokens")
        if self.lora and self.from_scratch:
            raise ValueError("lora cannot be combined with from_scratch: it would freeze random weights")
        for key in ("vision_tower", "projector"):
            if getattr(self, key) == "lora" and not self.lora:
                raise ValueError(f"{key}=lora needs model.lora")
        if self.quantize and not self.lora:
            raise ValueError("quantize needs model.lora, since quantized weights cannot train")
        return self


class SourceConfig(Section):
    path: Text
    name: Text | None = None
    weight: Annotated[Any, _staged(Amount | None, Amount)] = None
    max_epochs: Positive | None = None
    max_rows: Count | None = None
    format: Text = "auto"  # or a name in packing.formats.FORMATS
    columns: dict[str, str] = {}
    ignore_columns: tuple[Text, ...] = ()
    transform: Annotated[Any, PlainValidator(_row_function)] = None
    as_chat: bool = False
    image_root: Annotated[Text, AfterValidator(_anchored)] | None = None
    split: Annotated[Text, AfterValidator(_split_with_slice)] | None = None
    subset: Text | None = None
    revision: Text | None = None
    encoding: Annotated[Text, AfterValidator(_text_encoding)] | None = None
    text_unit: Literal["line", "paragraph", "file"] = "line"
    quoted: bool | None = None
    token_dtype: Literal["uint8", "uint16", "int32", "uint32", "int64"] | None = None
    eos_token_id: Whole | None = None

    @property
    def split_name(self) -> str | None:
        sliced = _SLICE.fullmatch(self.split or "")
        return (sliced[1] or None) if sliced else self.split

    @property
    def slice(self) -> tuple[str, str] | None:
        """Its two ends. Each is empty, a row or a percentage."""
        sliced = _SLICE.fullmatch(self.split or "")
        return (sliced[2], sliced[3]) if sliced else None


class DataConfig(Section):
    sources: list[SourceConfig] = Field(min_length=1)
    eval: list[SourceConfig] = []
    holdout: Annotated[Amount, Field(lt=1)] = 0.0
    seq_len: Annotated[Count, Field(ge=2)] = 2048
    stream_version: Annotated[Literal["auto", 1, 2], BeforeValidator(_not_a_flag)] = "auto"
    packing: Literal["auto", Packer] = "auto"
    overlong: Overlong = "auto"
    bad_rows: Literal["error", "skip"] = "error"
    chat_template: Text | None = None
    chat_template_kwargs: dict[str, Any] = {}
    processor_kwargs: dict[str, Any] = {}
    date: datetime.date = datetime.date(2024, 7, 26)
    targets: Literal["assistant", "last_turn", "all"] = "assistant"
    reasoning: Literal["auto", "each_turn", "last_turn", "drop"] = "auto"
    keep_columns: tuple[Annotated[Text, AfterValidator(_free_column)], ...] = ()
    cache_dir: Annotated[Text, AfterValidator(_anchored)] | None = None
    block_bytes: Annotated[Count, Field(le=1 << 30)] = 4 << 20
    shuffle: bool = True
    shuffle_groups: Annotated[Count, Field(le=1024)] = 64
    seed: Whole = 0
    actors: PoolSize = "auto"

    @field_validator("sources", "eval", mode="before")
    @classmethod
    def _paths_are_sources(cls, given: Any) -> Any:
        entries = given if isinstance(given, list | tuple) else [] if given is None else [given]
        return [entry if isinstance(entry, dict | SourceConfig) else {"path": entry} for entry in entries]

    @field_validator("sources")
    @classmethod
    def _all_weights_or_none(cls, sources: list[SourceConfig]) -> list[SourceConfig]:
        missing = [source.path for source in sources if source.weight is None]
        if 0 < len(missing) < len(sources):
            raise ValueError(f"give every source a weight, or none: {missing[0]} has no weight")
        stages = [dict(stages_of(source.weight)) for source in sources]
        for start in () if missing else sorted(set().union(*stages)):
            if not any(value_at(source.weight, start) for source in sources):
                raise ValueError(f"every source has the weight 0 from {start:,} tokens on")
        return sources

    @property
    def version(self) -> int:
        return STREAM_VERSION if self.stream_version == "auto" else self.stream_version

    @property
    def packer(self) -> Packer:
        return self.packing if self.packing != "auto" else "best_fit" if self.version == 1 else "fair"

    def begun_with(self, version: int = STREAM_VERSION) -> Self:
        """With each `auto` that decides the stream as it was for a stream of that version."""
        data = self.model_copy(update={"stream_version": version}) if self.stream_version == "auto" else self
        data.refuse_newer_keys(PackingError)
        return data.model_copy(update={"packing": data.packer})

    @property
    def weighted(self) -> bool:
        return len(self.sources) > 1 and self.sources[0].weight is not None

    @model_validator(mode="after")
    def _version_has_the_keys(self) -> Self:
        self.refuse_newer_keys()
        return self

    def refuse_newer_keys(self, error: type[Exception] = ValueError) -> None:
        asked = {
            "a schedule of weights": any(isinstance(each.weight, tuple) for each in self.sources),
            "a weight of 0": any(each.weight == 0 for each in self.sources),
            "max_epochs": any(each.max_epochs for each in self.sources),
            "max_rows": any(each.max_rows for each in self.sources + self.eval),
            "a slice": any(each.slice for each in self.sources + self.eval),
            "image_root": any(each.image_root for each in self.sources + self.eval),
            "processor_kwargs": bool(self.processor_kwargs),
            "shuffle_groups": self.shuffle_groups != DataConfig.model_fields["shuffle_groups"].default,
        }
        for what in filter(asked.get, asked if self.version == 1 else ()):
            raise error(f"{what} needs data.stream_version=2, and a run or its branch keeps the version it began with")


class TrainConfig(Section):
    workers: PoolSize = "auto"
    use_gpu: Literal["auto"] | bool = "auto"
    cpus_per_worker: Count | None = None
    packs_per_step: Annotated[Any, _staged(Count, Count)] = 8
    epochs: Annotated[Positive, AfterValidator(_whole_if_it_is), PlainSerializer(_whole_if_it_is)] | None = None
    max_steps: Count | None = None
    max_tokens: Count | None = None
    optimizer: Literal["adamw", "adamw_8bit", "muon"] = "adamw"
    lr: Amount = 2e-5
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    warmup: Amount = 0.03
    rewarmup: Whole = 0
    decay: Positive = 0.2
    min_lr_ratio: Fraction = 0.1
    betas: tuple[Annotated[Amount, Field(lt=1)], Annotated[Amount, Field(lt=1)]] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: Amount = 0.01
    max_grad_norm: Positive | None = 1.0
    objective: Annotated[Any, PlainValidator(_objective)] = "sft"  # or another in packing.objectives.base.OBJECTIVES
    beta: Positive = 0.1
    label_smoothing: Annotated[Amount, Field(lt=0.5)] = 0.0
    sft_weight: Amount = 0.0
    simpo_gamma: Amount = 0.5
    share_prefixes: Annotated[Any, _word_or(bool, "true, false", "auto")] = "auto"
    loss_weighting: Literal["token", "document"] = "token"
    unpacked_steps: Whole = 0
    z_loss: Amount = 0.0
    max_skipped_steps: Count = 5
    skip_spikes: Positive | None = None
    eval_every: Count | None = None
    eval_steps: Count | None = None
    eval_on_start: bool = False
    eval_samples: Annotated[Whole, Field(le=64)] = 0
    early_stopping: Count | None = None
    token_accuracy: bool = False
    callbacks: Annotated[Any, PlainValidator(_callbacks)] = ()
    sharding: Literal["auto", "ddp", "fsdp"] = "auto"
    shard_group: Count | None = None
    sequence_parallel: Count = 1
    expert_parallel: Count = 1
    activation_checkpointing: Annotated[Any, _word_or(bool, "true, false", "auto", "selective")] = "auto"
    forward_tokens: Annotated[Any, _word_or(Count | None, "a number from 1, null", "auto")] = "auto"
    compile: Annotated[Any, _word_or(bool, "true, false", "auto")] = "auto"
    float8: bool = False
    peak_flops: Positive | None = None

    @property
    def most_packs(self) -> int:
        """In one step."""
        return max(packs for _, packs in stages_of(self.packs_per_step))

    @property
    def epoch_limit(self) -> int | None:
        """The last that is begun."""
        if self.epochs is None and self.max_steps is None and self.max_tokens is None:
            return 1
        return math.ceil(self.epochs) if self.epochs else None


class RunConfig(Section):
    dir: Text = "runs/example"
    checkpoint_every: Count = 500
    checkpoint_every_s: Positive | None = None
    keep_checkpoints: Count = 3
    keep_every: Count | None = None
    keep_best: bool = False
    trackers: tuple[Literal["tensorboard", "wandb", "mlflow"], ...] = ("tensorboard",)
    export_every: Annotated[Any, PlainValidator(_interval), PlainSerializer(lambda each: each and str(each))] = None
    max_failures: Whole = 3
    stall_timeout_s: Positive = 1800
    wait_for_nodes_s: Positive = 1800
    branch_from: Text | None = None
    skip_steps: Whole = 0

    @model_validator(mode="after")
    def _only_a_branch_skips(self) -> Self:
        if self.skip_steps and not self.branch_from:
            raise ValueError("skip_steps needs run.branch_from")
        return self


class Config(Section):
    model: ModelConfig
    data: DataConfig
    train: TrainConfig = TrainConfig()
    run: RunConfig = RunConfig()

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        train, evaluates = self.train, self.data.eval or self.data.holdout
        needing = {
            f"train.{key}": getattr(train, key)
            for key in ("eval_every", "eval_on_start", "eval_samples", "early_stopping")
        }
        for key, value in (needing | {"run.keep_best": self.run.keep_best}).items():
            if value and not evaluates:
                raise ValueError(f"{key} needs data.eval or data.holdout")
        for key, asked in (("shard_group", train.shard_group), ("expert_parallel", train.expert_parallel > 1)):
            if asked and train.sharding == "ddp":
                raise ValueError(f"train.{key} needs train.sharding=fsdp")
        if train.early_stopping and not train.eval_every:
            raise ValueError("train.early_stopping needs train.eval_every")
        if train.optimizer != "adamw" and train.expert_parallel > 1:
            raise ValueError(f"train.optimizer={train.optimizer} cannot be combined with train.expert_parallel")
        if train.float8 and self.model.quantize:
            raise ValueError("train.float8 cannot be combined with model.quantize")
        if (train.shard_group or 0) % train.expert_parallel:
            raise ValueError("train.expert_parallel should divide train.shard_group")
        if isinstance(train.forward_tokens, int) and train.forward_tokens < self.data.seq_len:
            raise ValueError("train.forward_tokens is below data.seq_len, and a pack is never split between passes")
        (_, packs), *later = stages_of(train.packs_per_step)
        if later and train.unpacked_steps * packs * self.data.seq_len > later[0][0]:
            raise ValueError("train.packs_per_step may change before train.unpacked_steps have ended")
        if train.rewarmup and not self.run.branch_from:
            raise ValueError("train.rewarmup needs run.branch_from")
        for source in self.data.eval:
            if source.max_epochs:
                raise ValueError(f"max_epochs is for data.sources, and {source.path} is in data.eval")
        return self

    @model_validator(mode="after")
    def _objective_fits(self) -> Self:
        train, data, name = self.train, self.data, self.train.objective
        for key, objectives in _KEYS_OF_OBJECTIVES.items():
            if getattr(train, key) != TrainConfig.model_fields[key].default and name not in objectives:
                raise ValueError(f"train.{key} is for train.objective={' or '.join(objectives)}, not {name}")
        if train.loss_weighting != "token" and name != "sft":
            raise ValueError(f"train.loss_weighting is for train.objective=sft, not {name}")
        if data.targets == "all" and (name in PREFERENCE_OBJECTIVES or data.reasoning == "each_turn"):
            other = "data.reasoning=each_turn" if data.reasoning == "each_turn" else f"train.objective={name}"
            raise ValueError(f"data.targets=all cannot be combined with {other}: it would train on a prompt twice")
        return self

    @model_validator(mode="after")
    def _objective_chooses_the_format(self) -> Self:
        data, name = self.data, self.train.objective
        pairs = name in PREFERENCE_OBJECTIVES
        for source in data.sources + data.eval:
            if source.format != "auto" and (source.format == PREFERENCE) != pairs and (pairs or name == "sft"):
                raise ValueError(f"train.objective={name} cannot train on {source.path}, of format {source.format}")
        if pairs:
            lists = {"sources": data.sources, "eval": data.eval}
            lists = {
                key: [each.model_copy(update={"format": PREFERENCE}) for each in own] for key, own in lists.items()
            }
            object.__setattr__(self, "data", data.model_copy(update=lists))
        return self

    def begun_with(self, version: int = STREAM_VERSION) -> Self:
        data = self.data.begun_with(version)
        if data.version == 1 and (self.train.epochs or 0) % 1:
            raise PackingError("A fraction in train.epochs needs data.stream_version=2, and a run keeps its version.")
        return self.model_copy(update={"data": data})

    def with_code_loaded(self) -> Self:
        """The objective's and the callbacks', so that workers which cannot import their modules can run them."""
        loaded: dict[str, Any] = {"callbacks": tuple(load_user_function(e, "callback") for e in self.train.callbacks)}
        if isinstance(given := self.train.objective, str) and ":" in given:
            loaded["objective"] = load_user_function(given, "objective")
        return self.model_copy(update={"train": self.train.model_copy(update=loaded)})

    def saved(self) -> dict[str, Any]:
        """The whole tree as JSON values, with absolute paths and with no password or signature from a URI."""
        tree = self.model_dump()
        model, data, run = tree["model"], tree["data"], tree["run"]
        paths = [(each, "path") for each in data["sources"] + data["eval"]]
        paths_or_hub_ids = [(model["lora"], "init_from")] * bool(model["lora"]) + [
            (model, "name"),
            (model, "tokenizer"),
            (data, "chat_template"),
        ]
        for owner, key in paths + [(each, key) for each, key in paths_or_hub_ids if os.path.exists(each[key] or "")]:
            owner[key] = _anchored(owner[key])
        paths += [(each, "image_root") for each, _ in paths]
        for owner, key in [*paths, *paths_or_hub_ids, (data, "cache_dir"), (run, "dir"), (run, "branch_from")]:
            owner[key] = owner[key] and without_secrets(owner[key])
        return json.loads(json.dumps(tree, default=str))
