"""Plots for the pages. Each function returns a PNG as a `data:` URI, so that a page needs no other file."""

import base64
import io
import warnings
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

COLOURS = ["#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377", "#ee8866", "#999999"]

_STYLE: Any = {
    "text.parse_math": False,  # a source's name may hold "$"
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_FEW_POINTS = 40  # a line with fewer also gets a dot on each


def plot_lengths(histogram: dict[str, list[int]], seq_len: int) -> str:
    """Plot a histogram of documents' lengths, with a line at `seq_len`."""
    with matplotlib.rc_context(_STYLE):
        figure, axes = _new_figure(x_label="tokens in a document", y_label="documents")
        axes.stairs(histogram["documents"], histogram["edges"], fill=True, color=COLOURS[0])
        axes.axvline(seq_len, color=COLOURS[1], label=f"seq_len {seq_len:,}")
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.xaxis.set_minor_formatter("")
        axes.legend(frameon=False)
        return _data_uri(figure)


def plot_series(series: dict[str, list[list[float]]], label: str, from_zero: bool = False) -> str:
    """Plot a line for each named list of [step, value] points."""
    with matplotlib.rc_context(_STYLE):
        figure, axes = _new_figure(x_label="step", y_label=label)
        lines = {}
        for index, (name, points) in enumerate(series.items()):
            if not points:
                continue
            steps, values = zip(*points, strict=True)
            marker = "." if len(points) < _FEW_POINTS else ""
            (lines[name],) = axes.plot(steps, values, color=COLOURS[index % len(COLOURS)], marker=marker)
        if from_zero:
            _, top = axes.get_ylim()
            axes.set_ylim(0, top * 1.05)
        if len(series) > 1:
            axes.legend(lines.values(), lines.keys(), frameon=False)
        return _data_uri(figure)


def plot_shares(run: dict[str, Any]) -> str:
    """Plot each source's share of the tokens over a run, stacked. `run` is that key of `inspect`'s result."""
    last_stage_end = {**run["shares"][-1], "from_tokens": run["tokens"]}
    stages = [*run["shares"], last_stage_end]
    shares = {name: [stage["shares"][name] for stage in stages] for name in run["passes"]}
    labels = sorted(shares, key=lambda name: -max(shares[name]))
    layers = [shares[name] for name in labels]
    if len(layers) > len(COLOURS):  # the smallest sources are drawn as one, in the last colour
        named = len(COLOURS) - 1
        others = layers[named:]
        layers[named:] = [[sum(stage_shares) for stage_shares in zip(*others, strict=True)]]
        labels[named:] = [f"{len(others)} others"]

    with matplotlib.rc_context(_STYLE):
        figure, axes = _new_figure(x_label="tokens", y_label="share")
        areas = axes.stackplot([stage["from_tokens"] for stage in stages], *layers, colors=COLOURS, step="post")
        axes.legend(areas, labels, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        axes.margins(0)
        axes.yaxis.set_major_formatter("{x:.0%}")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        return _data_uri(figure)


def _new_figure(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.6, 2.3), layout="constrained")  # not pyplot's, which a notebook would also show
    return figure, figure.add_subplot(xlabel=x_label, ylabel=y_label)


def _data_uri(figure: Figure) -> str:
    png = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # a name in a script that the font lacks
        figure.savefig(png, format="png", dpi=160)
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
