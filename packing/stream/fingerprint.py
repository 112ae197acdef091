"""A stream's fingerprint: all that decides its batches, in a form that is stored and that can say what has changed.

A checkpoint stores these classes under their field names (see checkpoint/record.py).
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from packing.config.data import DataConfig
from packing.config.train import TrainConfig
from packing.formats.base import FileFormat
from packing.formats.modifiers import MEDIA, REJECTED_ANSWERS, VERDICTS
from packing.sources.base import digest_of
from packing.stream.read.estimates import TokenRates
from packing.stream.read.source import Source
from packing.stream.settings import Conventions
from packing.stream.spec import StreamSpec

# In place of a row function's digest: the source has a row function, and any code is accepted for it.
UNKNOWN_CODE = "unknown"

# data.bad_rows is not among these: up to the first bad row, where `error` stops, it makes no difference.
_STREAM_KEYS = ("seq_len", "packing", "overlong", "block_bytes", "shuffle", "seed", "holdout", "shuffle_groups")
_CHAT_KEYS = ("targets", "date", "chat_template_kwargs", "reasoning")


@dataclass(frozen=True)
class SourceFingerprint:
    """What decides one source's rows. Files are known by relative name, size and digest, not by folder or timestamp."""

    name: str
    weight: Any  # as a JSON value: null, a number, or a list of [tokens, weight]
    commit: str | None  # of a hub dataset
    format: tuple[str, ...]  # each distinct row format of its files with the columns that it reads, as JSON text
    transform: str | None  # the digest of the row function's code
    files: dict[str, tuple[int, str]]
    max_epochs: float | None = None
    max_rows: int | None = None
    slice: tuple[str, str] | None = None
    token_dtype: str | None = None
    eos_token_id: int | None = None
    as_chat: bool = False
    images: bool = False
    group_by: str = "none"  # `auto` only if that has found groups
    # Columns that bear on the loss, and that the config maps or ignores. None: not known, and so not compared.
    mapped_modifiers: dict[str, str] | None = None
    ignored_modifiers: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Fingerprint:
    keys: dict[str, Any]  # config keys such as "data.seed", with JSON values
    conventions: Conventions
    tokenizer: str  # this and the next two are digests
    template: str
    processor: str | None
    turn_ends: tuple[str, ...] | None  # the tokens that end a turn. None: not known, and so not compared.
    sources: tuple[SourceFingerprint, ...]
    rates: tuple[TokenRates, ...] | None  # what the mixture took from each source's sample. None: to be measured.
    image_files: tuple[dict[str, int], ...] = ()  # for each source: a hash of each image file that its sample names

    def digest(self) -> str:
        return digest_of(json.dumps(asdict(self), sort_keys=True).encode())


def deciding_keys(data: DataConfig, sources: Sequence[Source]) -> dict[str, Any]:
    """Return the `data` keys that decide the stream, with JSON values. Keys for chats count only if it has any."""
    names = list(_STREAM_KEYS)
    if any(source.has_prompts for source in sources):
        names += _CHAT_KEYS
    if data.keep_columns:
        names.append("keep_columns")
    if data.whole_groups:
        names.append("whole_groups")
    values = data.model_dump(include=set(names))
    system_prompts = [source.formats[0].system_prompt for source in sources]
    if any(system_prompts):
        names.append("system_prompt")
        values["system_prompt"] = system_prompts
    return _as_json({f"data.{name}": values[name] for name in names})


def fingerprint(spec: StreamSpec, train: TrainConfig | None = None) -> Fingerprint:
    """Make the stream's fingerprint. With `train`, it also covers how the packs are cut into steps."""
    keys = dict(spec.deciding_keys)
    if train:
        keys["train.packs_per_step"] = _as_json(train.packs_per_step)
        keys["train.unpacked_steps"] = train.unpacked_steps
    template_texts = [template.source for template in spec.templates.values()]
    return Fingerprint(
        keys=keys,
        conventions=spec.conventions,
        tokenizer=spec.tokenizer.digest,
        template=digest_of(json.dumps(template_texts).encode()),
        processor=spec.processor.digest if spec.processor else None,
        turn_ends=tuple(spec.tokenizer.turn_ends),
        sources=tuple(source_fingerprint(source) for source in spec.sources),
        rates=spec.mixture.rates,
        image_files=spec.image_files,
    )


def source_fingerprint(source: Source) -> SourceFingerprint:
    config = source.config
    # Thousands of shards share one format object, which is described only once.
    file_formats = {id(file_format): file_format for file_format in source.formats}.values()
    described_formats = {_describe_format(file_format) for file_format in file_formats}

    honoured = {part for file_format in file_formats for part in file_format.kind.optional + file_format.kind.modifiers}
    # These can only make a row bad. So, as with data.bad_rows, a run that stopped at one may go on by ignoring it.
    honoured -= {*VERDICTS, *REJECTED_ANSWERS, *MEDIA, "history"}
    first_format = source.formats[0]
    honoured -= {"input"} & set(first_format.kind.modifiers)

    return SourceFingerprint(
        name=source.name,
        weight=_as_json(config.weight),
        commit=source.commit,
        format=tuple(sorted(described_formats)),
        transform=source.function.digest if source.function else None,
        files={file.name: (file.size, file.digest) for file in source.files},
        max_epochs=config.max_epochs,
        max_rows=config.max_rows,
        slice=config.slice,
        token_dtype=config.token_dtype,
        eos_token_id=config.eos_token_id,
        as_chat=first_format.as_chat,
        images=source.images,
        group_by=source.group_by,
        mapped_modifiers={part: column for part, column in config.columns.items() if part in first_format.modifiers},
        ignored_modifiers=tuple(sorted(honoured & first_format.ignored)),
    )


def _as_json(value: Any) -> Any:
    """Return the value as it will be after storing it: a tuple becomes a list, and a date becomes YYYY-MM-DD."""
    return json.loads(json.dumps(value, default=str))


def differences(
    stored: Fingerprint, spec: StreamSpec, train: TrainConfig | None = None, sources_key: str = "data.sources"
) -> list[str]:
    """List, in words for the user, how the stream differs from the one that `stored` was made of."""
    current = fingerprint(spec, train)
    changes = _key_differences(stored.keys, current.keys)
    if stored.tokenizer != current.tokenizer:
        changes.append("the tokenizer differs (model.tokenizer, model.add_tokens, model.eos_token)")
    if stored.processor != current.processor:
        changes.append("images are prepared in another way (data.processor_kwargs)")
    if stored.template != current.template or stored.turn_ends not in (None, current.turn_ends):
        changes.append("the chat template differs (data.chat_template)")
    if len(stored.sources) != len(current.sources):
        changes.append(f"{sources_key} had {len(stored.sources)} entries and now has {len(current.sources)}")
        return changes

    for index, (was, now) in enumerate(zip(stored.sources, current.sources, strict=True)):
        reasons = row_differences(was, now)
        same_mapped = was.mapped_modifiers in (None, now.mapped_modifiers)
        same_ignored = was.ignored_modifiers in (None, now.ignored_modifiers)
        if not (same_mapped and same_ignored):
            reasons.append("`columns` or `ignore_columns` differs")
        if stored.image_files:
            reasons += _replaced_images(stored.image_files[index], current.image_files[index])
        changes += [f"in {sources_key}.{index} ('{was.name}'), {reason}" for reason in reasons]
        if was.weight != now.weight:
            changes.append(f"data.sources.{index}.weight was {was.weight} and is now {now.weight}")
        if was.max_epochs != now.max_epochs:
            changes.append(f"data.sources.{index}.max_epochs was {was.max_epochs} and is now {now.max_epochs}")
    return changes


def _replaced_images(was: dict[str, int], now: dict[str, int]) -> list[str]:
    names = [name for name, key in was.items() if now.get(name, key) != key]
    if len(names) > 1:
        return [f"the image {names[0]} has changed (and {len(names) - 1:,} more)"]
    return [f"the image {name} has changed" for name in names]


def _key_differences(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    changes = []
    for key, was in stored.items():
        if key == "data.overlong" and was == "error":
            continue  # no row has been too long yet, so every policy would have given the same batches
        if key in current and current[key] != was:
            changes.append(f"{key} was {was} and is now {current[key]}")
    for key in ("data.keep_columns", "data.whole_groups", "data.system_prompt"):
        if (key in stored) != (key in current):
            changes.append(f"{key} differs")
    return changes


def row_differences(was: SourceFingerprint, now: SourceFingerprint) -> list[str]:
    """List why a source no longer has the same rows in the same places. If empty, its bookmark still holds."""
    files_by_change = {
        "is gone": [name for name in was.files if name not in now.files],
        "is new": [name for name in now.files if name not in was.files],
        "has changed": [name for name in was.files if name in now.files and was.files[name] != now.files[name]],
    }
    reasons = []
    for change, names in files_by_change.items():
        if len(names) == 1:
            reasons.append(f"the file {names[0]} {change}")
        elif names:
            reasons.append(f"the file {names[0]} {change} (and {len(names) - 1:,} more)")

    if was.max_rows != now.max_rows or was.slice != now.slice:
        reasons.append("max_rows or the slice in `split` differs")
    accepts_any_code = was.transform == UNKNOWN_CODE and now.transform is not None
    if was.transform != now.transform and not accepts_any_code:
        reasons.append("the row function (transform) differs")
    format_fields = ("format", "token_dtype", "eos_token_id", "as_chat", "images")
    if any(getattr(was, name) != getattr(now, name) for name in format_fields):
        reasons.append("the format or columns differ")
    if was.group_by != now.group_by:
        reasons.append(f"group_by was {was.group_by} and is now {now.group_by}")
    return reasons


def pin_sources(data: DataConfig, stored: Fingerprint, revisions: Sequence[str | None]) -> DataConfig:
    """Give the sources the names and hub commits that the stream began with, unless the config asks for others.

    `revisions` has the `revision` key of each source as the config had it then.
    """
    if len(data.sources) != len(stored.sources):
        return data
    sources = []
    for source, was, asked_revision in zip(data.sources, stored.sources, revisions, strict=True):
        keeps_commit = was.commit and source.path.startswith("hf://") and source.revision == asked_revision
        revision = was.commit if keeps_commit else source.revision
        sources.append(source.model_copy(update={"name": source.name or was.name, "revision": revision}))
    return data.model_copy(update={"sources": sources})


def keep_rates(stored: Fingerprint, spec: StreamSpec) -> StreamSpec:
    """Give the stream the token rates that it began with. They decide its blocks, and a new sample may give others."""
    if stored.rates is None or len(stored.rates) != len(spec.sources):
        return spec
    return replace(spec, mixture=replace(spec.mixture, rates=stored.rates))


def _describe_format(file_format: FileFormat) -> str:
    description = [file_format.kind.name, file_format.columns]
    if file_format.kind.digest:
        description.append(file_format.kind.digest)
    return json.dumps(description)
