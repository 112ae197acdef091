"""Everything that decides the stream: as it is sent to every actor, and as a fingerprint that says what changed."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Protocol

from packing.config.schema import WHOLE_CHATS, DataConfig, TrainConfig
from packing.core.errors import PackingError
from packing.core.stages import stages_of, value_at
from packing.formats.corrections import READERS_VERSION
from packing.formats.modifiers import MEDIA, REJECTED, VERDICTS
from packing.formats.template import Templates
from packing.sources.base import digest_of
from packing.storage.location import Credentials
from packing.stream.cursor import Address, Counts, Cursor
from packing.stream.read.blocks import Block
from packing.stream.read.sample import Estimate
from packing.stream.read.source import Source, metered_names
from packing.stream.settings import PackSettings, ReadSettings
from packing.tokenization.encoder import Tokenizer
from packing.tokenization.processor import Processor

_KEYS = ("seq_len", "packing", "overlong", "block_bytes", "shuffle", "seed", "holdout")
_SOURCE_KEYS = ("max_epochs", "token_dtype", "eos_token_id", "max_rows", "slice")
_CHAT_KEYS = ("targets", "date", "chat_template_kwargs")
OTHER_PLAN = "a sample of the sources' rows gives other token counts, so the rows or their policy have changed"
Fingerprint = dict[str, Any]


class Plan(Protocol):
    """The order in which a stream's rows are read. Each version of the stream has its own."""

    @property
    def turns(self) -> tuple[int, ...]:
        """The token counts at which its stages end."""

    @property
    def passes(self) -> list[float]:
        """Over each source, in the first epoch; estimated."""

    @property
    def extents(self) -> list[Any]:
        """What it has taken from each source's sample, as JSON values."""

    def blocks(self, start: Address, epochs: int | None) -> Iterator[Block]: ...

    def tasks(self, start: Address, epochs: int | None, wanted: float) -> list[Any]:
        """Read tasks for the first of those blocks: about `wanted` epochs' worth, which may be infinite."""

    def read(self, task: Any, start: Address) -> Iterator[Block]: ...


@dataclass(frozen=True)
class Remarks:
    """What the sample has shown, for each command to say once."""

    ignored: dict[str, list[str]]  # by source: columns and message keys
    weighted: list[str]  # the sources in which some targets weigh more than others
    omitted: dict[str, tuple[dict[str, int], int]]  # by source: as in `Counts`, and among how many rows
    warnings: list[str]
    shared: float = 0  # the part of its tokens that lie in a prefix which another of its documents has too


@dataclass(frozen=True)
class StreamSpec:
    config: DataConfig
    sources: tuple[Source, ...]
    tokenizer: Tokenizer
    templates: Templates
    added_tokens: tuple[int, ...]  # those that the chat template writes, or that the sample has
    stop_tokens: tuple[int, ...]  # those that end an answer, a call or a text
    estimates: tuple[Estimate, ...]
    plan: Plan
    credentials: Credentials
    remarks: Remarks
    kept_plan: bool = False  # under stream version 1: it is from before the tokens were corrected
    processor: Processor | None = None  # if a source has images
    pixels: bool = True  # false: images are decoded to find the bad ones, and go on as their files' bytes

    @property
    def reading(self) -> ReadSettings:
        return ReadSettings.from_config(self.config)

    @property
    def packing(self) -> PackSettings:
        return PackSettings.from_config(self.config)

    @cached_property
    def names(self) -> list[str]:
        return metered_names(self.sources)

    @cached_property
    def epoch(self) -> Estimate:
        """The first."""
        pairs = list(zip(self.estimates, self.plan.passes, strict=True))
        return Estimate(*(math.fsum(getattr(e, key.name) * passes for e, passes in pairs) for key in fields(Estimate)))

    def start(self, train: TrainConfig | None = None) -> Cursor:
        """The cursor before the first step."""
        singles = train.unpacked_steps * value_at(train.packs_per_step, 0) if train else 0
        if singles and any(each.kind.prepacked for source in self.sources for each in source.formats):
            raise PackingError("train.unpacked_steps cannot be used with data that is already packed.")
        return Cursor(
            source_tokens=dict.fromkeys(self.names, 0), counts=(Counts(),) * len(self.sources), singles=singles
        )

    def name_origin(self, source: int, file: int, row: int) -> dict[str, Any]:
        return {"source": self.sources[source].name, "file": self.sources[source].files[file].name, "row": row}

    def require_yield(self, counts: Sequence[Counts]) -> None:
        """Refuse an epoch in which a source gave nothing to learn from."""
        for source, source_counts in zip(self.sources, counts, strict=True):
            staged = source.config.weight == 0 or len(stages_of(source.config.weight)) > 1  # it may not be read yet
            if not source_counts.target_tokens and (source_counts.rows or not staged):
                raise no_yield(
                    source, self.config, source_counts.rows, source_counts.skipped_rows, source_counts.skipped_examples
                )


def no_yield(source: Source, config: DataConfig, rows: int, bad: int, examples: list[str]) -> PackingError:
    message = f"The source '{source.name}' ({source.config.path}) yields no target tokens in {rows:,} rows."
    if source.holdout and source.holdout.held:
        message += f" They are its held-out rows: raise data.holdout from {config.holdout}."
    if bad:
        message += f" {bad:,} are bad, such as {examples[0]}."
    if bad < rows:
        filtered = "filtered out, " if source.function else ""
        message += (
            f" {rows - bad:,} are {filtered}empty, unlabelled, or keep no target within data.seq_len={config.seq_len} "
            f"under data.overlong={config.overlong}."
        )
    return PackingError(message)


def fingerprint(spec: StreamSpec, train: TrainConfig | None = None) -> Fingerprint:
    """data.bad_rows is absent: up to the first bad row, where `error` stops, it makes no difference."""
    has_prompts, data = any(source.has_prompts for source in spec.sources), spec.config.model_dump()
    keys = {f"data.{key}": data[key] for key in _KEYS + _CHAT_KEYS * has_prompts}
    keys |= {"data.keep_columns": data["keep_columns"]} if data["keep_columns"] else {}
    keys |= {"data.shuffle_groups": data["shuffle_groups"]} if spec.config.version > 1 else {}
    if train:
        keys |= {"train.packs_per_step": train.packs_per_step, "train.unpacked_steps": train.unpacked_steps}
    stream = {
        "version": spec.config.version,
        "keys": keys,
        "tokenizer": spec.tokenizer.digest,
        "template": digest_of(json.dumps([each.source for each in spec.templates.values()]).encode()),
        "sources": [_source_fingerprint(source) for source in spec.sources],
        "plan": spec.plan.extents,
        **({"processor": spec.processor.digest} if spec.processor else {}),
        "readers": {
            "version": READERS_VERSION,
            "kept_plan": spec.kept_plan,
            "reasoning": spec.config.reasoning if has_prompts else "auto",
            "turn_ends": spec.tokenizer.turn_ends,
            "modifiers": [_modifiers(source) for source in spec.sources],
        },
    }
    return json.loads(json.dumps(stream, default=str))  # a date becomes YYYY-MM-DD


def _source_fingerprint(source: Source) -> dict[str, Any]:
    """Files are known by relative name, size and digest, not by their folder or timestamp."""
    return {
        "name": source.name,
        "weight": source.config.weight,
        **{key: value for key in _SOURCE_KEYS if (value := getattr(source.config, key)) is not None},
        **({"as_chat": True} if source.config.as_chat else {}),
        **({"images": True} if source.images else {}),
        "commit": source.commit,
        "format": sorted({json.dumps([e.kind.name, e.columns]) for e in {id(e): e for e in source.formats}.values()}),
        "transform": source.function and source.function.digests[0],
        "files": {file.name: [file.size, file.digest] for file in source.files},
    }


def _modifiers(source: Source) -> list[Any]:
    """Those that the config maps or ignores. Like data.bad_rows, one that rules rows out may be ignored later on."""
    honoured = {part for kind in {each.kind for each in source.formats} for part in kind.optional + kind.modifiers}
    honoured -= {*VERDICTS, *REJECTED, *MEDIA, "history"}
    mapped = {part: column for part, column in source.config.columns.items() if part in source.formats[0].modifiers}
    return [mapped, sorted(honoured & source.formats[0].ignored)]


def differences(old: Fingerprint, spec: StreamSpec, train: TrainConfig | None = None) -> list[str]:
    new = fingerprint(spec, train)
    if old["version"] != new["version"]:
        return [f"data.stream_version was {old['version']} and is now {new['version']}"]
    changes = [
        f"{key} was {was} and is now {new['keys'][key]}"
        for key, was in old["keys"].items()
        # Like bad_rows, `error` may give way to another policy.
        if key in new["keys"] and new["keys"][key] != was and (key, was) != ("data.overlong", "error")
    ]
    if old["tokenizer"] != new["tokenizer"]:
        changes.append("the tokenizer differs (model.tokenizer, model.add_tokens)")
    if old.get("processor") != new.get("processor"):
        changes.append("images are prepared in another way (data.processor_kwargs)")
    if ("data.keep_columns" in old["keys"]) != ("data.keep_columns" in new["keys"]):
        changes.append("data.keep_columns differs")
    whole = WHOLE_CHATS if "data.targets" in old["keys"] else "auto"
    was, now = old.get("readers", new["readers"] | {"reasoning": whole}), new["readers"]
    if was["reasoning"] != now["reasoning"]:
        changes.append(f"data.reasoning was {was['reasoning']} and is now {now['reasoning']}")
    if old["template"] != new["template"] or was["turn_ends"] != now["turn_ends"]:
        changes.append("the chat template differs (data.chat_template)")
    if len(old["sources"]) != len(new["sources"]):
        return [*changes, f"data.sources had {len(old['sources'])} entries and now has {len(new['sources'])}"]
    for index, (before, source) in enumerate(zip(old["sources"], spec.sources, strict=True)):
        after = new["sources"][index]
        reasons = source_differences(before, source, after)
        if was["modifiers"][index] != now["modifiers"][index]:
            reasons.append("`columns` or `ignore_columns` differs")
        changes += [f"in data.sources.{index} ('{before['name']}'), {each}" for each in reasons]
        changes += [
            f"data.sources.{index}.{key} was {before.get(key)} and is now {after.get(key)}"
            for key in ("weight", "max_epochs")
            if before.get(key) != after.get(key)
        ]
    if not changes and old["plan"] != new["plan"]:
        changes.append(OTHER_PLAN)
    return changes


def source_differences(was: dict[str, Any], source: Source, now: dict[str, Any] | None = None) -> list[str]:
    now = now or json.loads(json.dumps(_source_fingerprint(source)))
    before, after = was["files"], now["files"]
    changes = {
        "is gone": [name for name in before if name not in after],
        "is new": [name for name in after if name not in before],
        "has changed": [name for name in before if name in after and before[name] != after[name]],
    }
    reasons = [
        f"the file {names[0]} {change}" + f" (and {len(names) - 1:,} more)" * (len(names) > 1)
        for change, names in changes.items()
        if names
    ]
    if any(was.get(key) != now.get(key) for key in ("max_rows", "slice")):
        reasons.append("max_rows or the slice in `split` differs")
    if was["transform"] not in (source.function.digests if source.function else [None]):
        reasons.append("the row function (transform) differs")
    if any(was.get(key) != now.get(key) for key in ("format", "token_dtype", "eos_token_id", "as_chat", "images")):
        reasons.append("the format or columns differ")
    return reasons


def pinned(data: DataConfig, old: Fingerprint, revisions: list[str | None]) -> DataConfig:
    """`data` with the version, source names and hub commits of an earlier start, where it does not ask for others."""
    data = data.begun_with(old["version"])
    if len(data.sources) != len(old["sources"]):
        return data
    sources = []
    for source, was, asked in zip(data.sources, old["sources"], revisions, strict=True):
        keeps_commit = was["commit"] and source.path.startswith("hf://") and source.revision == asked
        revision = was["commit"] if keeps_commit else source.revision
        sources.append(source.model_copy(update={"name": source.name or was["name"], "revision": revision}))
    return data.model_copy(update={"sources": sources})
