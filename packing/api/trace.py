"""`packing trace`: the documents of one step of a run."""

import os
from dataclasses import replace
from typing import Any

import yaml

from packing.api.load_config import load_config
from packing.checkpoint import folders as checkpoints
from packing.checkpoint.metrics_log import read_metrics
from packing.checkpoint.record import place_from_metrics
from packing.checkpoint.run_folder import RESOLVED
from packing.checkpoint.upgrade import TRAINED_BEFORE_UPGRADE, refuse_step_of_other_stream, upgrade_config
from packing.config.loading import read_config
from packing.core.errors import PackingError, brief
from packing.core.stages import BatchSize
from packing.core.tokens import Packs
from packing.reports.decode import describe_segments
from packing.reports.pages import Shown
from packing.storage.location import Location
from packing.stream.cursor import Counts
from packing.stream.local import steps_from
from packing.stream.spec import StreamSpec
from packing.training.job.run_stream import open_run_stream
from packing.training.job.start import open_run_sources

MetricsLine = dict[str, Any]

_SHOWN_TOKENS = 60  # of each document
_SHOWN_METRICS = ("step", "epoch", "loss", "grad_norm", "batch_digest")


class Trace(Shown):
    page = "trace"


def trace(run_dir: str | os.PathLike[str], step: int, *overrides: str) -> Trace:
    """List the documents that a run trained on in one step, with the file and row of each.

    ```python
    for document in packing.trace("runs/main", 1234)["documents"]:
        print(document["file"], document["row"])
    ```

    Steps count from 1. Only the data around that step is read. If the data has moved, give its new path as an override.
    See [trace](inspect.md#find-the-rows-behind-a-loss-spike-trace).

    It returns a page with `step`, `epoch`, `loss`, `grad_norm`, `batch_digest` and `documents`.
    """
    folder = Location.of(run_dir)
    if not (folder / RESOLVED).exists():
        raise PackingError(f"{folder} is not a run: it has no {RESOLVED}.")
    line, next_line = _find_line(folder, step)
    refuse_step_of_other_stream(line, next_line)

    config = read_config(_read_resolved(folder))  # the run's objective need not be at hand
    if overrides:
        config = load_config(config, overrides)
    latest = checkpoints.newest(folder)
    stream = open_run_stream(config, open_run_sources(config, latest), latest)
    spec = replace(stream.spec, pixels=False)

    # A branch's metrics begin with its parent's lines, which are of another stream.
    packs = _replay(spec, line, config.train.packs_per_step) if step > stream.start.step else None
    if packs is None:
        message = f"The data no longer gives the tokens that step {step} was trained on."
        if step <= stream.start.step and not config.run.branch_from:
            message = f"Step {step} {TRAINED_BEFORE_UPGRADE}"
        if config.run.branch_from:
            message += f" If it is from before the branch, trace it in {config.run.branch_from}."
        raise PackingError(message)

    documents = describe_segments(spec, stream.pretrained.tokenizer, packs, _SHOWN_TOKENS)
    for document, (source, file, row) in zip(documents, packs.origins.tolist(), strict=True):
        document["row"] = spec.sources[source].files[file].row_number(row)
    return Trace({key: line[key] for key in _SHOWN_METRICS}, documents=documents)


def _find_line(folder: Location, step: int) -> tuple[MetricsLine, MetricsLine | None]:
    """Return the step's line of the run's metrics, and the line after it if there is one."""
    last_step = 0
    lines = read_metrics(folder)
    for line in lines:
        last_step = line["step"]
        if last_step == step:
            return line, next(lines, None)
    raise PackingError(f"{folder} has no step {step}: it has trained {last_step:,}.")


def _read_resolved(folder: Location) -> dict[str, Any]:
    try:
        return upgrade_config(yaml.safe_load((folder / RESOLVED).read()))
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise PackingError(f"{folder / RESOLVED} is damaged: {brief(error)}") from None


def _replay(spec: StreamSpec, line: MetricsLine, packs_per_step: BatchSize) -> Packs | None:
    """Make the packs of the line's step again. Returns None if they are not those that the run trained on."""
    cursor = replace(
        place_from_metrics(line),
        # The tokens before the step decide the batch size and the stage. Their sources do not matter.
        source_tokens={"": line["consumed_tokens"] - line["tokens"]},
        # Earlier blocks are not read, so no source must be refused at the epoch's end for having given no targets.
        counts=(Counts(target_tokens=1),) * len(spec.sources),
    )
    replayed = next(steps_from(spec, cursor, packs_per_step, cursor.address.epoch + 1), None)
    if replayed is None or replayed.info.digest != line["batch_digest"]:
        return None
    return replayed.packs
