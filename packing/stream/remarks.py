"""Telling the user, at the start, what of their data is ignored or left out."""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence

from packing.config.schema import DataConfig
from packing.core.console import notice, warn
from packing.core.tokens import WEIGHTS, Problem
from packing.formats.modifiers import OF_CHATS
from packing.formats.reasoning import REASONING
from packing.formats.style import Style
from packing.sources.base import DataFile
from packing.stream.pack.row_tokenizer import RowTokenizer, Tokenized
from packing.stream.read.blocks import Chunk
from packing.stream.read.forecast import Forecast
from packing.stream.read.source import Source
from packing.stream.spec import Remarks, StreamSpec

_MOST_NAMES = 40
_MANY_PASSES = 4.05


def remarks_on(
    tokenize: RowTokenizer,
    samples: Sequence[list[Chunk]],
    tokenized: Sequence[Tokenized],
    styles: list[Style],
    shared: float,
) -> Remarks:
    data, remarks = tokenize.config, Remarks({}, [], {}, [], shared)
    for source, chunks, rows in zip(tokenize.sources, samples, [each.documents for each in tokenized], strict=True):
        if ignored := _ignored(source, chunks, tokenize):
            remarks.ignored[source.name] = ignored
        if WEIGHTS in rows.token_columns:
            remarks.weighted.append(source.name)
        remarks.omitted[source.name] = Counter(each for some in rows.omitted.values() for each in some), len(rows)
    for end in dict.fromkeys(end for style in styles for end in style.text_ends):
        if end not in tokenize.encoder.tokenizer.added:
            remarks.warnings.append(
                f"The template ends turns with {end}, which is not one token, so generation cannot stop on it. "
                "Put it in model.add_tokens."
            )
    if styles and (data.packing == "wrap" or data.overlong == "split"):
        remarks.warnings.append(
            "data.packing=wrap and data.overlong=split cut chats anywhere, so some answers will lose their prompts."
        )
    return remarks


def omission_warnings(data: DataConfig, source: str, omitted: Mapping[str, int], among: str) -> list[str]:
    remedy = {
        REASONING: "In a new run, data.reasoning=each_turn keeps all of it under any template. "
        "data.reasoning=last_turn keeps that of the last turn and accepts the loss of the rest, "
        "and data.reasoning=drop leaves all out.",
        "": "Another data.chat_template, or a row function, may keep it.",
    }
    return [
        f"In {count:,} {among} of '{source}', {what} is left out of the tokens. {remedy.get(what, remedy[''])}"
        for what, count in omitted.items()
        if what != REASONING or data.reasoning not in ("last_turn", "drop")
    ]


def _ignored(source: Source, chunks: list[Chunk], tokenize: RowTokenizer) -> list[str]:
    columns = {
        name
        for index, form in {id(form): (index, form) for index, form in enumerate(source.formats)}.values()
        for name in set(source.files[index].schema.names) - set(source.columns(index))
        if name.strip().lower() not in form.ignored and name not in form.kind.notes
    }
    keys: set[str] = set()
    for chunk in chunks:
        rows = source.rows(chunk.file, chunk.rows.batch.take(chunk.kept))
        keys |= rows.format.kind.ignored_keys(rows, tokenize.row_encoder)
        if rows.columnar:
            rows = source.rows(
                chunk.file, rows.batch.select([e for p, e in rows.format.modifiers.items() if p in OF_CHATS])
            )
        for record in (each for each in rows.records if not isinstance(each, Problem)):
            columns |= {str(name) for name, value in record.items() if rows.format.ignores(name, value)}
    return [*sorted(columns), *(f"{key} (in a message)" for key in sorted(keys))]


def describe_remarks(spec: StreamSpec) -> list[str]:
    """Those that are no warning."""
    lines = []
    for name, ignored in spec.remarks.ignored.items():
        more = f" and {len(ignored) - _MOST_NAMES:,} more" * (len(ignored) > _MOST_NAMES)
        lines.append(f"Ignored in '{name}': {', '.join(each[:80] for each in ignored[:_MOST_NAMES])}{more}.")
    return lines + [
        f"The loss on '{name}' follows the weights in its rows. The source's `ignore_columns` can leave a column out."
        for name in spec.remarks.weighted
    ]


def overlap_warnings(training: Sequence[Source], evaluation: Sequence[Source]) -> list[str]:
    def identity(file: DataFile) -> str:
        return os.path.realpath(file.location.key) if file.location.is_local else str(file.location)

    if all(source.holdout for source in evaluation):
        return []
    by_file: dict[str, list[tuple[Source, int]]] = {}
    for source in training:
        for number, file in enumerate(source.files):
            by_file.setdefault(identity(file), []).append((source, number))

    def rows(source: Source, file: int) -> dict[int, tuple[float, float]]:
        """By group."""
        if source.selection is None:
            return dict.fromkeys(range(len(source.files[file].groups)), (0, math.inf))
        return {group: each[:2] for (at, group), each in source.selection.items() if at == file}

    def meet(left: dict[int, tuple[float, float]], right: dict[int, tuple[float, float]]) -> bool:
        return any(left[each][0] < right[each][1] and right[each][0] < left[each][1] for each in left.keys() & right)

    warnings = [
        f"{file.location} is in data.eval, and is also trained on, in the source '{other.name}'. "
        "Move it, or narrow that source with a glob or `split`."
        for source in evaluation
        if not source.holdout
        for number, file in enumerate(source.files)
        for other, at in by_file.get(identity(file), ())
        if meet(rows(source, number), rows(other, at))
    ]
    return list(dict.fromkeys(warnings))


def run_warnings(spec: StreamSpec, ahead: Forecast) -> list[str]:
    """Of what the whole run will read."""
    warnings = [
        f"'{source.name}' is repeated {passes:,.1f} times over the run. Lower its weight, or give it max_epochs."
        for source, passes in zip(spec.sources, ahead.passes, strict=True)
        if passes > _MANY_PASSES and spec.config.weighted and not source.config.max_epochs
    ]
    if not spec.config.weighted and (passes := max(ahead.passes)) > _MANY_PASSES:
        warnings.append(f"The data is repeated {passes:,.1f} times over the run.")
    return warnings + [
        f"The run ends after about {ahead.tokens:,.0f} tokens, so the weights for {turn:,} tokens never apply."
        for turn in [each for each in spec.plan.turns if each >= ahead.tokens][:1]
    ]


def announce(spec: StreamSpec, evaluation: StreamSpec | None = None) -> None:
    specs = [spec, evaluation] if evaluation else [spec]
    for line in dict.fromkeys(line for each in specs for line in describe_remarks(each)):
        notice(line)
    overlaps = overlap_warnings(spec.sources, evaluation.sources) if evaluation else []
    omissions = [
        line
        for each in specs
        for name, (omitted, rows) in each.remarks.omitted.items()
        for line in omission_warnings(each.config, name, omitted, f"of {rows:,} sampled rows")
    ]
    for line in dict.fromkeys([*(line for each in specs for line in each.remarks.warnings), *omissions, *overlaps]):
        warn(line)
