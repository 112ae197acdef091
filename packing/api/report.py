"""`packing report`: how a run went, from its metrics.jsonl."""

import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from packing.checkpoint.metrics_log import METRICS, read_metrics
from packing.core.errors import PackingError
from packing.reports.pages import Shown
from packing.storage.location import Location

_WAIT_LIMIT = 0.01  # the data has kept up if training waited for it less than this share of the steps' time
_PLOTTED_METRICS = ("loss", "eval_loss", "tokens_per_s", "fill", "data_wait_s", "grad_norm")
_MOST_METRIC_POINTS = 1000
_MOST_SHARE_POINTS = 100  # fewer, since a single step's shares are noisy

Points = list[tuple[int, float]]  # (step, value)


class Report(Shown):
    """What `report` returns."""

    page = "report"


def report(run_dir: str | os.PathLike[str], *, html: str | os.PathLike[str] | None = None) -> Report:
    """Plot a run, finished or not, and say whether its data kept up with training.

    ```python
    packing.report("runs/main", html="run.html")["data_kept_up"]
    ```

    `html` is a file to write the page to. See [report](inspect.md#plot-a-run-report).

    It returns a page with `run_dir`, `steps`, `tokens`, the last `loss` and `eval_loss`, the median `tokens_per_s`,
    `data_wait_share`, `data_kept_up` and `verdict`. The plotted points are in `series` and `source_shares`.
    """
    folder = Location.of(run_dir)
    metrics = _RunMetrics()
    for line in read_metrics(folder):
        metrics.add_step(line)
    if not metrics.last_step:
        raise PackingError(f"{folder} has no {METRICS}, or no step in it.")

    eval_losses = [loss for _, loss in metrics.series["eval_loss"]]
    speeds = [speed for _, speed in metrics.series["tokens_per_s"]]
    result = Report(
        run_dir=str(folder),
        steps=metrics.last_step["step"],
        tokens=metrics.last_step["consumed_tokens"],
        loss=metrics.last_step["loss"],
        eval_loss=eval_losses[-1] if eval_losses else None,
        tokens_per_s=float(np.median(speeds)),
        data_wait_share=metrics.wait_share,
        data_kept_up=metrics.wait_share < _WAIT_LIMIT,
        verdict=_judge_data_wait(metrics),
        series={name: _downsample(points, _MOST_METRIC_POINTS) for name, points in metrics.series.items()},
        source_shares={name: _downsample(points, _MOST_SHARE_POINTS) for name, points in metrics.shares.items()},
    )
    if html:
        result.write_html(html)
    return result


@dataclass
class _RunMetrics:
    """What the report needs of metrics.jsonl, gathered a line at a time."""

    series: dict[str, Points] = field(default_factory=lambda: {name: [] for name in _PLOTTED_METRICS})
    shares: dict[str, Points] = field(default_factory=dict)  # each source's share of each step's tokens
    wait_seconds: float = 0.0
    step_seconds: float = 0.0
    last_step: dict[str, Any] = field(default_factory=dict)

    @property
    def wait_share(self) -> float:
        return self.wait_seconds / self.step_seconds if self.step_seconds else 0.0

    def add_step(self, line: dict[str, Any]) -> None:
        for name, points in self.series.items():
            if line.get(name) is not None:
                points.append((line["step"], line[name]))

        totals_before = self.last_step.get("source_tokens", {})
        for source, total in line["source_tokens"].items():
            step_tokens = total - totals_before.get(source, 0)
            self.shares.setdefault(source, []).append((line["step"], step_tokens / line["tokens"]))

        if not line.get("first"):  # the first step after each start waits for the pipeline to begin
            self.wait_seconds += line["data_wait_s"]
            self.step_seconds += line["step_s"]
        self.last_step = line


def _judge_data_wait(metrics: _RunMetrics) -> str:
    if not metrics.step_seconds:
        return "The run has too few steps to say whether the data kept up."
    if metrics.wait_share < _WAIT_LIMIT:
        return f"The data kept up: training waited for it {metrics.wait_share:.2%} of the time."
    return (
        f"The data did not keep up: training waited for it {metrics.wait_share:.1%} of the time. "
        "Raise data.actors and give the cluster CPUs for them, or set data.cache_dir."
    )


def _downsample(points: Points, most: int) -> list[list[float]]:
    """Average neighbouring points, so that at most `most` remain."""
    if not points:
        return []
    groups = np.array_split(np.array(points), min(len(points), most))
    return [group.mean(axis=0).tolist() for group in groups]
