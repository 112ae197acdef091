"""`packing report`: how a run went."""

import os
from typing import Any

import numpy as np

from packing.checkpoint.run_folder import METRICS, read_metrics
from packing.core.errors import PackingError
from packing.reports.pages import Shown
from packing.storage.location import Location

_WAIT_LIMIT = 0.01  # of the time in steps
_MOST_POINTS = 1000
_SERIES = ("loss", "eval_loss", "tokens_per_s", "fill", "data_wait_s", "grad_norm")


class Report(Shown):
    page = "report"


def report(run_dir: str | os.PathLike[str], *, html: Any = None) -> Report:
    """Plots of a run, finished or not, and a verdict on its data. `html` is a file to write the page to."""
    folder = Location.of(run_dir)
    series: dict[str, list[tuple[int, float]]] = {name: [] for name in _SERIES}
    shares: dict[str, list[tuple[int, float]]] = {}
    waited = spent = 0.0
    last: dict[str, Any] = {}
    for line in read_metrics(folder):
        for name, points in series.items():
            if line.get(name) is not None:
                points.append((line["step"], line[name]))
        for name, tokens in line["source_tokens"].items():
            step_tokens = tokens - last.get("source_tokens", {}).get(name, 0)
            shares.setdefault(name, []).append((line["step"], step_tokens / line["tokens"]))
        if not line.get("first"):  # after each start, one step waits for the pipeline to begin
            waited, spent = waited + line["data_wait_s"], spent + line["step_s"]
        last = line
    if not last:
        raise PackingError(f"{folder} has no {METRICS}, or no step in it.")
    wait = waited / spent if spent else 0.0
    result = Report(
        run_dir=str(folder),
        steps=last["step"],
        tokens=last["consumed_tokens"],
        loss=last["loss"],
        eval_loss=series["eval_loss"][-1][1] if series["eval_loss"] else None,
        tokens_per_s=float(np.median([value for _, value in series["tokens_per_s"]])),
        data_wait_share=wait,
        data_kept_up=wait < _WAIT_LIMIT,
        verdict=_verdict(wait, bool(spent)),
        series={name: _thinned(points) for name, points in series.items()},
        source_shares={name: _thinned(points, 100) for name, points in shares.items()},
    )
    if html:
        result.write_html(html)
    return result


def _verdict(wait: float, known: bool) -> str:
    if not known:
        return "The run has too few steps to say whether the data kept up."
    if wait < _WAIT_LIMIT:
        return f"The data kept up: training waited for it {wait:.2%} of the time."
    return (
        f"The data did not keep up: training waited for it {wait:.1%} of the time. Raise data.actors and give the "
        "cluster CPUs for them, or set data.cache_dir."
    )


def _thinned(points: list[tuple[int, float]], most: int = _MOST_POINTS) -> list[list[float]]:
    """Means of neighbouring steps, where there are too many to draw."""
    return (
        [part.mean(axis=0).tolist() for part in np.array_split(np.array(points), min(len(points), most))]
        if points
        else []
    )
