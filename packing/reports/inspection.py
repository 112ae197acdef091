"""The parts of `packing inspect`'s result that come from the stream alone. Each is made of JSON values."""

import math
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from packing.core.prefixes import distinct_tokens
from packing.core.tokens import Packs
from packing.reports.decode import decode_runs, describe_segments
from packing.reports.lengths import PackingSimulation, describe_lengths
from packing.reports.survey import Survey
from packing.reports.tables import Result
from packing.stream.batching.cost import Cost
from packing.stream.batching.micro_batches import Batching, assign_micro_batches
from packing.stream.cursor import Address
from packing.stream.pack.account import make_manifest
from packing.stream.pack.block_packer import BlockPacker
from packing.stream.read.forecast import Forecast
from packing.stream.read.sample import draw_sample
from packing.stream.remarks import loss_warnings, omission_warnings
from packing.stream.spec import StreamSpec

_PICTURED_PACKS = 32
_DECODED_PACKS = 2
_DECODED_RUN_TOKENS = 160
_SIMULATED_FILL_ERROR = 0.005  # relative, of a fill that is simulated on sampled lengths

# For the number of files that a step draws on.
_WATCHED_BLOCKS = 8
_WATCHED_BLOCKS_WITH_IMAGES = 2
_ENOUGH_FILES = 64

# Where warnings begin.
_MANY_ROWS_CUT = 0.05
_LOW_FILL = 0.9
_WORTHWHILE_FILL_GAIN = 0.02


def describe_epoch(spec: StreamSpec, survey: Survey, tokenizer: Any, packs_per_step: int) -> Result:
    """Return the keys of `pack`'s manifest, `estimated`, and most of `details`."""
    seq_len = spec.packing.seq_len
    epoch_tokens = sum(counts.tokens for counts in survey.counts)
    simulation = _make_simulation(spec, survey)
    kept = simulation.table.kept_at(seq_len)
    simulated = simulation.count_packs(seq_len, spec.packing.packer)
    scale_to_epoch = epoch_tokens / max(int(kept.sum()), 1)

    packs = survey.packs
    if not packs:
        is_prepacked = all(source.is_prepacked and not source.grouping for source in spec.sources)
        packs = round((len(kept) if is_prepacked else simulated.packs) * scale_to_epoch)

    pictured = survey.first_packs.slice(0, min(len(survey.first_packs), _PICTURED_PACKS))
    by_most_segments = np.argsort(-np.diff(pictured.bounds), kind="stable")  # these have the most boundaries to show
    decoded = pictured.take(by_most_segments[:_DECODED_PACKS])

    result = make_manifest(spec, packs, survey.counts)
    result["estimated"] = survey.errors is not None
    result["groups"] = survey.groups.describe([counts.tokens for counts in survey.counts])
    result["details"] = {
        "packs_per_step": packs_per_step,
        "overlong": spec.packing.overlong,
        "documents_per_pack": simulated.segments * scale_to_epoch / packs,
        "sources": _describe_sources(spec, survey, tokenizer),
        "packers": simulation.compare_packers(seq_len, epoch_tokens, packs_per_step),
        "seq_lens": simulation.compare_seq_lens(spec.packing.packer),
        "pictured": describe_segments(spec, tokenizer, pictured, most_tokens=None),
        "decoded": describe_segments(spec, tokenizer, decoded, most_tokens=_DECODED_RUN_TOKENS, thumbnails=True),
    }
    return result


def _make_simulation(spec: StreamSpec, survey: Survey) -> PackingSimulation:
    usable_rows = [counts.rows - counts.skipped_rows - counts.filtered_rows for counts in survey.counts]
    all_rows = sum(counts.rows for counts in survey.counts)
    block_documents = spec.reading.block_bytes * all_rows / max(spec.epoch.bytes, 1)
    return PackingSimulation(survey.lengths.mix_sources(usable_rows, spec.reading.seed), max(1.0, block_documents))


def describe_evaluation(spec: StreamSpec, survey: Survey, tokenizer: Any) -> Result:
    """Return the `eval` key: the evaluation stream's sources, under the same keys as those of training."""
    result = {
        "sources": make_manifest(spec, 1, survey.counts)["sources"],  # these do not depend on the number of packs
        "estimated": survey.errors is not None,
        "details": {"sources": _describe_sources(spec, survey, tokenizer)},
    }
    if survey.errors is not None:
        result["errors"] = {"sources": _errors_by_source(spec, survey.errors)}
    return result


def _describe_sources(spec: StreamSpec, survey: Survey, tokenizer: Any) -> dict[str, Result]:
    epoch_tokens = sum(counts.tokens for counts in survey.counts)
    descriptions = {}
    for index, source in enumerate(spec.sources):
        if index not in survey.lengths.examples:  # the first epoch does not read this source
            sample = draw_sample(source, index, spec.reading.seed, share=0, thorough=False)
            survey.lengths.add(BlockPacker(spec).tokenize(sample.chunks))
        example = survey.lengths.examples[index]
        descriptions[source.name] = {
            "format": " and ".join(sorted({file_format.kind.name for file_format in source.formats})),
            "columns": source.formats[0].columns,
            "ignored": spec.remarks.ignored.get(source.name, []),
            "files": len(source.files),
            "share": survey.counts[index].tokens / epoch_tokens,
            "passes": spec.mixture.passes[index],
            "lengths": describe_lengths(survey.lengths.source_table(index), spec.packing.seq_len),
            "bad_examples": survey.counts[index].skipped_examples,
            "example": {
                **spec.name_origin(*example.origin),
                "text": decode_runs(tokenizer, example.ids, example.labels, _DECODED_RUN_TOKENS),
            },
        }
    return descriptions


def describe_errors(spec: StreamSpec, survey: Survey, result: Result) -> Result:
    """Return the `errors` key of an estimated result: those of the totals, and under `sources` each source's own."""
    source_errors = survey.errors
    assert source_errors is not None
    # The sources were sampled independently, so their errors add in quadrature.
    totals = {name: math.hypot(*(errors[name] for errors in source_errors)) for name in source_errors[0]}
    relative_pack_error = math.hypot(
        totals["tokens"] / result["tokens"], _SIMULATED_FILL_ERROR, survey.groups.relative_room_error
    )
    for name in ("packs", "steps_per_epoch"):
        totals[name] = result[name] * relative_pack_error
    return {**_round_up(totals), "sources": _errors_by_source(spec, source_errors)}


def _errors_by_source(spec: StreamSpec, source_errors: tuple[dict[str, float], ...]) -> dict[str, dict[str, int]]:
    return {source.name: _round_up(errors) for source, errors in zip(spec.sources, source_errors, strict=True)}


def _round_up(errors: dict[str, float]) -> dict[str, int]:
    return {name: math.ceil(error) for name, error in errors.items() if name != "free_tokens"}  # as in a manifest


def describe_forecast(spec: StreamSpec, forecast: Forecast) -> Result:
    """Return the `run` key: the estimated tokens of the whole run, and each source's passes and shares."""
    names = [source.name for source in spec.sources]
    return {
        "tokens": round(forecast.tokens),
        "passes": dict(zip(names, forecast.passes, strict=True)),
        "shares": [
            {"from_tokens": round(from_tokens), "shares": dict(zip(names, shares, strict=True))}
            for from_tokens, shares in forecast.shares
        ],
    }


def count_files_per_step(spec: StreamSpec, packs_per_step: int) -> Result:
    """Count the files that the steps of the first few blocks draw on.

    `mean` is for one step, and `first_steps` for all `steps` of them together. `possible` is about how many files that
    many rows would draw on if they were well shuffled.
    """
    packer = BlockPacker(spec)
    block_count = _WATCHED_BLOCKS_WITH_IMAGES if spec.processor else _WATCHED_BLOCKS
    packs = Packs.join([packer(block).packs for block in islice(spec.mixture.blocks(Address(), 1), block_count)])
    segment_files = packs.origins[["source", "file"]]

    files_by_step = []
    for first_pack in range(0, len(packs), packs_per_step):
        stop_pack = min(first_pack + packs_per_step, len(packs))
        step_files = segment_files[packs.bounds[first_pack] : packs.bounds[stop_pack]]
        files_by_step.append(len(np.unique(step_files)))

    rows_by_source = np.bincount(np.unique(packs.origins)["source"], minlength=len(spec.sources))
    possible = sum(
        min(len(source.files), rows / 2, _ENOUGH_FILES * rows / rows_by_source.sum())
        for source, rows in zip(spec.sources, rows_by_source, strict=True)
    )
    return {
        "mean": float(np.mean(files_by_step)),
        "steps": len(files_by_step),
        "first_steps": len(np.unique(segment_files)),
        "possible": round(possible),
        "files": sum(len(source.files) for source in spec.sources),
    }


def measure_prefix_sharing(step: Packs, spec: StreamSpec, forward_tokens: int | str | None) -> dict[str, int]:
    """Count a step's tokens, and those that one worker would compute if it computed each shared prefix once."""
    # Only the planner could resolve `auto`. Without a number, a micro-batch is taken to be as on a CPU.
    micro_batch_tokens = spec.limits.packs_worth_joining * spec.packing.seq_len
    if isinstance(forward_tokens, int):
        micro_batch_tokens = forward_tokens
    batching = Batching(forward_tokens=micro_batch_tokens, regrouped_tokens=micro_batch_tokens, share=True)
    assignment = assign_micro_batches(step, ranks=1, cost=Cost(linear=1, quadratic=0), batching=batching)
    units = replace(step, bounds=assignment.bounds)  # the same segments, with each unit as a pack
    computed_tokens = 0
    for unit_numbers in assignment.units[0]:
        micro_batch = units.take(np.array(unit_numbers))
        computed_tokens += distinct_tokens(micro_batch.prefix_ids, micro_batch.offsets[:-1], micro_batch.lengths)
    return {"tokens": len(step.ids), "computed_tokens": computed_tokens}


def source_warnings(spec: StreamSpec, result: Result) -> list[str]:
    """Warn of what the sources lose. `result` is that of training, or its `eval` key."""
    warnings = loss_warnings(spec) + spec.remarks.warnings
    for name, details in result["details"]["sources"].items():
        counts = result["sources"][name]
        warnings += omission_warnings(spec.packing.chat, name, counts.get("omitted", {}), "rows")
        rows_cut = (counts["truncated_rows"] + counts["dropped_rows"]) / max(counts["rows"], 1)
        if rows_cut > _MANY_ROWS_CUT:
            tokens_lost = 1 - counts["tokens"] / counts["input_tokens"]
            usual_length = details["lengths"]["p99"]
            warnings.append(
                f"{rows_cut:.0%} of the rows of '{name}' are cut off or dropped, which loses {tokens_lost:.0%} of its "
                f"tokens. {spec.packing.advice_to_fit(usual_length)} (99% of the rows fit in {usual_length:,} tokens), "
                "or change data.overlong."
            )
        if counts["skipped_rows"]:
            warnings.append(
                f"{counts['skipped_rows']:,} rows of '{name}' are bad, and data.bad_rows=skip leaves them out."
            )
    return warnings


def pack_warnings(result: Result, shuffle: bool) -> list[str]:
    """Warn of packs that are far from full, and of steps that draw on few files."""
    warnings = []
    if result["fill"] < _LOW_FILL:
        fills = {packer["packer"]: packer["fill"] for packer in result["details"]["packers"]}
        if fills["fair"] > result["fill"] + _WORTHWHILE_FILL_GAIN:
            remedy = "Set data.packing=fair"
            if result["packing"] == "none":
                remedy += ", and lower train.packs_per_step to keep the batch size"
        else:
            remedy = "Raise data.block_bytes or change data.seq_len"
        warnings.append(f"Packs are only {result['fill']:.0%} full. {remedy}.")

    files = result["details"]["files_per_step"]
    if files["first_steps"] < files["possible"] / 2:
        remedy = "Raise data.shuffle_groups" if shuffle else "Set data.shuffle=true"
        warnings.append(
            f"A step draws on {files['mean']:.0f} of {files['files']:,} files, and the first {files['steps']:,} "
            f"steps on {files['first_steps']:,}. If a file holds one topic, steps are no fair sample. {remedy}."
        )
    return warnings
