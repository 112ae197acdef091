"""`packing inspect`: what a config will do to its data. It needs no weights and no cluster."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from packing.api.load_config import load_config
from packing.config.data import DataConfig
from packing.config.loading import ConfigLike
from packing.config.schema import Config
from packing.config.train import TrainConfig
from packing.core.prefixes import WORTH_SHARING
from packing.core.stages import value_at
from packing.core.tokens import Packs
from packing.reports import inspection
from packing.reports.pages import Shown
from packing.reports.row import describe_row
from packing.reports.survey import Survey, take_survey
from packing.stream.read.opening import evaluation_sources, open_eval_sources, open_sources
from packing.stream.read.source import Source
from packing.stream.remarks import describe_remarks, overlap_warnings, rating_warnings, run_warnings
from packing.stream.settings import NEW_STREAM, Conventions
from packing.stream.spec import StreamSpec
from packing.stream.startup import make_spec
from packing.tokenization.pretrained import Pretrained, load_pretrained
from packing.training.job.auto_values import with_step_size
from packing.training.job.dropout import dropout_warning
from packing.training.job.initial_model import with_initial_model
from packing.training.job.run_length import Pace, batch_warnings, forecast_run
from packing.training.job.schedule import make_schedule
from packing.training.job.teacher import check_teacher


class Inspection(Shown):
    """What `inspect` returns: the keys of `pack`'s manifest, and others such as `warnings`, `eval` and `details`.

    If `estimated` is true, the counts come from a sample, and `errors` has their errors.
    """

    page = "inspection"


class Row(Shown):
    """What `inspect` returns for one row."""

    page = "row"


def inspect(
    config: ConfigLike,
    *overrides: str,
    full: bool = False,
    html: str | os.PathLike[str] | None = None,
    row: str | None = None,
) -> Shown:
    """Show what a config does to one epoch of its data, with no weights and no cluster.

    ```python
    packing.inspect("my.yaml", html="page.html")["steps_per_epoch"]
    ```

    A large corpus is judged from a sample, unless `full` is true. `html` is a file to write the page to. See
    [inspect](inspect.md#check-your-data-inspect).

    It returns a page with the keys of a [manifest](outputs.md#the-manifest), and with `steps_per_epoch`,
    `examples_per_step`, `tokens_per_step`, `run`, `prefix_sharing`, `warnings`, `details` and `estimated`. If
    `estimated` is true, the counts come from a sample, and `errors` has their margins of error.

    With `row="SOURCE:N"`, it returns only that row's `file`, `row`, `segments` and `notes`.
    """
    settings = with_initial_model(load_config(config, overrides))
    sources = open_sources(settings.data, count_rows=full)
    pretrained = load_pretrained(settings)
    result: Shown
    if row is None:
        result = _inspect_epoch(settings, sources, pretrained, full)
    else:
        result = _inspect_row(settings.data, sources, pretrained, str(row))
    if html:
        result.write_html(html)
    return result


def _inspect_row(data: DataConfig, training: Sequence[Source], pretrained: Pretrained, name: str) -> Row:
    # Whatever is wrong with the row is to be shown, and must not be an error.
    changes = {"bad_rows": "skip", "shuffle": False, "cache_dir": None, "packing": "none"}
    if data.overlong == "error":
        changes["overlong"] = "auto"
    lenient = data.model_copy(update=changes)
    conventions = NEW_STREAM
    if data.seq_len == "auto":  # it depends on all the sources
        conventions = make_spec(lenient, tuple(training), pretrained).conventions
    evaluation = open_eval_sources(data)
    description = describe_row(
        name,
        training=training,
        evaluation=evaluation,
        make_spec=lambda source: _make_spec_without_pixels(lenient, (source,), pretrained, conventions),
        tokenizer=pretrained.tokenizer,
    )
    return Row(description)


def _inspect_epoch(config: Config, sources: tuple[Source, ...], pretrained: Pretrained, full: bool) -> Inspection:
    spec = _make_spec_without_pixels(config.data, sources, pretrained)
    config = with_step_size(config, spec)
    check_teacher(config, pretrained, spec.processor)
    survey = take_survey(spec, full)
    result = Inspection(inspection.describe_epoch(spec, survey, pretrained.tokenizer, config.train.most_packs))
    _add_steps(result, spec, survey, config.train)
    if survey.errors is not None:
        result["errors"] = inspection.describe_errors(spec, survey, result)

    forecast = forecast_run(config.train, spec, spec.start())
    result["run"] = inspection.describe_forecast(spec, forecast)
    result["run"]["steps"] = make_schedule(config.train, spec, spec.start()).steps
    result["details"]["notes"] = describe_remarks(spec)
    result["warnings"] = [
        *inspection.source_warnings(spec, result),
        *inspection.pack_warnings(result, shuffle=spec.reading.shuffle),
        *batch_warnings(config.train, result["run"]["steps"], result["examples_per_step"]),
        *run_warnings(spec, forecast),
    ]
    if config.train.objective == "sft":
        result["warnings"] += rating_warnings(spec)
    _add_prefix_sharing(result, spec, config.train, survey.first_packs)
    if warning := dropout_warning(config, pretrained.config, spec):
        result["warnings"].append(warning)

    if eval_sources := evaluation_sources(config.data, sources):
        eval_spec = _make_spec_without_pixels(config.data, eval_sources, pretrained)
        _add_evaluation(result, eval_spec, training=sources, tokenizer=pretrained.tokenizer, full=full)
    return result


def _make_spec_without_pixels(
    data: DataConfig, sources: tuple[Source, ...], pretrained: Pretrained, conventions: Conventions = NEW_STREAM
) -> StreamSpec:
    return replace(make_spec(data, sources, pretrained, conventions), pixels=False)


def _add_steps(result: Inspection, spec: StreamSpec, survey: Survey, train: TrainConfig) -> None:
    """Add how many steps an epoch has, and what a step holds."""
    tokens = result["tokens"]
    pace = Pace(train, tokens / result["packs"])  # it follows a batch size that changes during the run
    result["steps_per_epoch"] = math.ceil(pace.steps(0, tokens))

    full_size_steps = max(result["packs"] / train.most_packs, 1)
    examples = 0.0
    for index, counts in enumerate(survey.counts):
        used_rows = counts.rows - counts.skipped_rows - counts.filtered_rows - counts.dropped_rows
        examples += used_rows * survey.groups.examples_per_row(index)
    result["examples_per_step"] = examples / full_size_steps
    result["tokens_per_step"] = tokens / full_size_steps
    result["details"]["files_per_step"] = inspection.count_files_per_step(spec, value_at(train.packs_per_step, 0))


def _add_prefix_sharing(result: Inspection, spec: StreamSpec, train: TrainConfig, first_packs: Packs) -> None:
    """Add what train.share_prefixes would save in the first step."""
    first_step = first_packs.slice(0, min(len(first_packs), train.most_packs))
    sharing = inspection.measure_prefix_sharing(first_step, spec, train.forward_tokens)
    result["prefix_sharing"] = sharing
    if spec.remarks.shared >= WORTH_SHARING:
        tokens = sharing["tokens"]
        computed = sharing["computed_tokens"]
        result["details"]["notes"].append(
            f"With train.share_prefixes, the first step computes {computed:,} of its {tokens:,} tokens, "
            f"which is {tokens / computed:.2f} times less work."
        )


def _add_evaluation(
    result: Inspection, spec: StreamSpec, training: Sequence[Source], tokenizer: Any, full: bool
) -> None:
    """Add the evaluation stream `spec`, with those of its notes and warnings that training does not have too."""
    result["eval"] = inspection.describe_evaluation(spec, take_survey(spec, full), tokenizer)
    notes = result["details"]["notes"] + describe_remarks(spec)
    result["details"]["notes"] = list(dict.fromkeys(notes))
    warnings = result["warnings"] + inspection.source_warnings(spec, result["eval"])
    warnings += overlap_warnings(training, spec.sources)
    result["warnings"] = list(dict.fromkeys(warnings))
