"""`packing inspect`: what a config will do to its data. It needs no weights and no cluster."""

import math
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from packing.config.loading import ConfigLike, load_config
from packing.config.schema import Config, TrainConfig
from packing.core.prefixes import WORTH_SHARING, distinct_tokens
from packing.core.stages import value_at
from packing.core.tokens import Packs
from packing.reports.decode import decode, describe_segments
from packing.reports.lengths import compare_lengths, compare_packers, count_packs, describe_lengths
from packing.reports.pages import Shown
from packing.reports.row import describe_row
from packing.reports.survey import Survey, take_survey
from packing.stream.batching.balance import Cost
from packing.stream.batching.micro_batches import Batching, assign
from packing.stream.cursor import Address
from packing.stream.pack.block_packer import BlockPacker
from packing.stream.pack.output import make_manifest
from packing.stream.read.forecast import Forecast
from packing.stream.read.opening import evaluation_sources, open_sources
from packing.stream.read.sample import draw_sample
from packing.stream.remarks import describe_remarks, omission_warnings, overlap_warnings, run_warnings
from packing.stream.spec import StreamSpec
from packing.stream.startup import make_spec
from packing.tokenization.pretrained import load_pretrained
from packing.training.schedule import Pace, batch_warnings, forecast_run, make_schedule

_PICTURED_PACKS, _DECODED_PACKS = 32, 2
_WATCHED_BLOCKS = 8
_WIDE = 64  # files
_FILL_ERROR = 0.005  # of a fill that is simulated on sampled lengths


class Inspection(Shown):
    """The keys of `pack`'s manifest, `estimated`, `errors` where it is, `eval`, and more under `details`."""

    page = "inspection"


class Row(Shown):
    page = "row"


def inspect(config: ConfigLike, *overrides: str, full: bool = False, html: Any = None, row: str | None = None) -> Shown:
    """Survey one epoch. A large corpus is sampled, unless `full`. `html` is a file to write the page to.

    With `row`, as "SOURCE:N", show only that row.
    """
    settings = load_config(config, overrides).begun_with()
    sources, pretrained = open_sources(settings.data, count_rows=full), load_pretrained(settings)
    if row is not None:
        shown = Row(describe_row(settings.data, sources, pretrained, row))
        if html:
            shown.write_html(html)
        return shown
    spec = replace(make_spec(settings.data, sources, pretrained), pixels=False)
    survey = take_survey(spec, full)
    data, per_step = spec.config, settings.train.most_packs
    mixed = survey.lengths.mixed([each.rows - each.skipped_rows - each.filtered_rows for each in survey.counts])
    tokens = sum(each.tokens for each in survey.counts)
    block_documents = max(1.0, data.block_bytes * sum(each.rows for each in survey.counts) / max(spec.epoch.bytes, 1))
    kept = mixed.kept(data.seq_len)
    packs, segments = count_packs(kept, data.seq_len, data.packer, block_documents)
    if all(result.kind.prepacked for source in spec.sources for result in source.formats):
        packs = len(kept)
    scale = tokens / max(int(kept.sum()), 1)

    result = Inspection(make_manifest(spec, survey.packs or round(packs * scale), survey.counts))
    result["estimated"], result["steps_per_epoch"] = (
        survey.errors is not None,
        math.ceil(Pace(settings.train, tokens / result["packs"]).steps(0, tokens)),
    )
    if survey.errors is not None:
        errors = {name: math.hypot(*(each[name] for each in survey.errors)) for name in survey.errors[0]}
        errors |= {
            name: result[name] * math.hypot(errors["tokens"] / tokens, _FILL_ERROR)
            for name in ("packs", "steps_per_epoch")
        }
        by_source = {source.name: _rounded(each) for source, each in zip(spec.sources, survey.errors, strict=True)}
        result["errors"] = {**_rounded(errors), "sources": by_source}
    first = survey.first_packs
    result["details"] = {
        "packs_per_step": per_step,
        "overlong": data.overlong,
        "documents_per_pack": segments * scale / result["packs"],
        "sources": {
            source.name: _source(spec, index, survey, pretrained.tokenizer) for index, source in enumerate(spec.sources)
        },
        "packers": compare_packers(mixed, data.seq_len, block_documents, tokens, per_step),
        "seq_lens": compare_lengths(mixed, data.packer, block_documents),
        "pictured": describe_segments(spec, None, first.slice(0, min(len(first), _PICTURED_PACKS)), None),
        "decoded": describe_segments(spec, pretrained.tokenizer, first.take(_busiest(first)), 160, thumbnails=True),
    }
    ahead = forecast_run(settings.train, spec, spec.start())
    result["run"], result["details"]["files_per_step"] = _run(spec, ahead), _files_per_step(spec, settings.train)
    steps = max(result["packs"] / per_step, 1)
    used = result["rows"] - result["skipped_rows"] - result["filtered_rows"] - result["dropped_rows"]
    result["examples_per_step"], result["tokens_per_step"] = used / steps, tokens / steps
    result["run"]["steps"] = make_schedule(settings.train, spec, spec.start(), True).steps
    result["details"]["notes"] = describe_remarks(spec)
    result["warnings"] = _warnings(settings, spec, result) + run_warnings(spec, ahead)
    result["prefix_sharing"] = sharing = _sharing(settings, first.slice(0, min(len(first), per_step)))
    if spec.remarks.shared >= WORTH_SHARING:
        tokens, computed = sharing["tokens"], sharing["computed_tokens"]
        result["details"]["notes"].append(
            f"With train.share_prefixes, the first step computes {computed:,} of its {tokens:,} tokens, "
            f"which is {tokens / computed:.2f} times less work."
        )
    if held := evaluation_sources(data, sources):
        _add_evaluation(
            result, replace(make_spec(data, held, pretrained), pixels=False), spec, full, pretrained.tokenizer
        )
    if html:
        result.write_html(html)
    return result


def _sharing(config: Config, packs: Packs) -> dict[str, int]:
    """On one worker, and in micro-batches of one pack's size unless the config has another."""
    size = config.train.forward_tokens if isinstance(config.train.forward_tokens, int) else config.data.seq_len
    assignment = assign(packs, 1, Cost(1, 0), Batching(size, size, share=True))
    parts = (replace(packs, bounds=assignment.bounds).take(np.array(each)) for each in assignment.units[0])
    return {
        "tokens": len(packs.ids),
        "computed_tokens": sum(distinct_tokens(e.prefix_ids, e.offsets[:-1], e.lengths) for e in parts),
    }


def _add_evaluation(result: Inspection, spec: StreamSpec, training: StreamSpec, full: bool, tokenizer: Any) -> None:
    survey = take_survey(spec, full)
    sources = make_manifest(spec, 1, survey.counts)["sources"]
    details = {source.name: _source(spec, index, survey, tokenizer) for index, source in enumerate(spec.sources)}
    result["eval"] = {"sources": sources, "estimated": survey.errors is not None, "details": {"sources": details}}
    if survey.errors is not None:
        result["eval"]["errors"] = {"sources": dict(zip(sources, map(_rounded, survey.errors), strict=True))}
    result["details"]["notes"] = list(dict.fromkeys(result["details"]["notes"] + describe_remarks(spec)))
    warnings = _source_warnings(spec, result["eval"]) + overlap_warnings(training.sources, spec.sources)
    result["warnings"] = list(dict.fromkeys(result["warnings"] + warnings))


def _run(spec: StreamSpec, ahead: Forecast) -> dict[str, Any]:
    """Estimated."""
    names = [source.name for source in spec.sources]
    return {
        "tokens": round(ahead.tokens),
        "passes": dict(zip(names, ahead.passes, strict=True)),
        "shares": [
            {"from_tokens": round(at), "shares": dict(zip(names, each, strict=True))} for at, each in ahead.shares
        ],
    }


def _files_per_step(spec: StreamSpec, train: TrainConfig) -> dict[str, Any]:
    """Over the steps of the first few blocks. `possible`: what that many rows would draw on, if drawn at random."""
    packer, by_step, watched = BlockPacker(spec), [], 2 if spec.processor else _WATCHED_BLOCKS
    packs = Packs.join([packer(each).packs for each in islice(spec.plan.blocks(Address(), 1), watched)])
    per_step, files = value_at(train.packs_per_step, 0), packs.origins[["source", "file"]]
    for at in range(0, len(packs), per_step):
        by_step.append(len(np.unique(files[packs.bounds[at] : packs.bounds[min(at + per_step, len(packs))]])))
    rows = np.bincount(np.unique(packs.origins)["source"], minlength=len(spec.sources))
    possible = sum(
        min(len(source.files), count / 2, _WIDE * count / rows.sum())
        for source, count in zip(spec.sources, rows, strict=True)
    )
    return {
        "mean": float(np.mean(by_step)),
        "steps": len(by_step),
        "first_steps": len(np.unique(files)),
        "possible": round(possible),
        "files": sum(len(source.files) for source in spec.sources),
    }


def _rounded(errors: dict[str, float]) -> dict[str, int]:
    return {name: math.ceil(value) for name, value in errors.items()}


def _busiest(packs: Any) -> Any:
    """Of the pictured packs, those with the most boundaries to show."""
    sizes = (packs.bounds[1:] - packs.bounds[:-1])[:_PICTURED_PACKS]
    return (-sizes).argsort(kind="stable")[:_DECODED_PACKS]


def _source(spec: StreamSpec, index: int, survey: Survey, tokenizer: Any) -> dict[str, Any]:
    source, lengths = spec.sources[index], survey.lengths
    if index not in lengths.examples:  # the first epoch does not read it
        lengths.add(BlockPacker(spec).tokenize(draw_sample(source, index, spec.config.seed, 0, False).chunks))
    example = lengths.examples[index]
    return {
        "format": " and ".join(sorted({result.kind.name for result in source.formats})),
        "columns": source.formats[0].columns,
        "ignored": spec.remarks.ignored.get(source.name, []),
        "files": len(source.files),
        "share": survey.counts[index].tokens / sum(each.tokens for each in survey.counts),
        "passes": spec.plan.passes[index],
        "lengths": describe_lengths(survey.lengths.of(index), spec.config.seq_len),
        "bad_examples": survey.counts[index].skipped_examples,
        "example": {**spec.name_origin(*example.origin), "text": decode(tokenizer, example.ids, example.labels, 160)},
    }


def _source_warnings(spec: StreamSpec, result: dict[str, Any]) -> list[str]:
    warnings = list(spec.remarks.warnings)
    for name, summary in result["details"]["sources"].items():
        counts = result["sources"][name]
        warnings += omission_warnings(spec.config, name, counts.get("omitted", {}), "rows")
        cut = (counts["truncated_rows"] + counts["dropped_rows"]) / max(counts["rows"], 1)
        if cut > 0.05:
            warnings.append(
                f"{cut:.0%} of the rows of '{name}' are cut off or dropped, which loses "
                f"{1 - counts['tokens'] / counts['input_tokens']:.0%} of its tokens. Raise data.seq_len "
                f"(99% of them fit in {summary['lengths']['p99']:,}), or change data.overlong."
            )
        if counts["skipped_rows"]:
            warnings.append(
                f"{counts['skipped_rows']:,} rows of '{name}' are bad, and data.bad_rows=skip leaves them out."
            )
    return warnings


def _warnings(config: Config, spec: StreamSpec, result: Inspection) -> list[str]:
    warnings, best = _source_warnings(spec, result), result["details"]["packers"][0]["fill"]
    if result["fill"] < 0.9:
        key = (
            "Set data.packing=fair" if best > result["fill"] + 0.02 else "Raise data.block_bytes or change data.seq_len"
        )
        warnings.append(f"Packs are only {result['fill']:.0%} full. {key}.")
    if (drawn := result["details"]["files_per_step"])["first_steps"] < drawn["possible"] / 2:
        key = "Set data.shuffle=true" if not spec.config.shuffle else "Raise data.shuffle_groups"
        key = "Start a new run under data.stream_version=2" if spec.config.version == 1 and spec.config.shuffle else key
        warnings.append(
            f"A step draws on {drawn['mean']:.0f} of {drawn['files']:,} files, and the first {drawn['steps']:,} "
            f"steps on {drawn['first_steps']:,}. If a file holds one topic, steps are no fair sample. {key}."
        )
    return warnings + batch_warnings(config.train, result["run"]["steps"], result["examples_per_step"])
