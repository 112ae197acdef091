"""Plots, as images that a page can hold."""

import base64
import io
import warnings
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

COLOURS = ["#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377", "#ee8866", "#999999"]
_STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


def histogram(bins: dict[str, list[int]], seq_len: int) -> str:
    with matplotlib.rc_context(_STYLE):
        figure, axes = _figure("tokens in a document", "documents")
        axes.stairs(bins["documents"], bins["edges"], fill=True, color=COLOURS[0])
        axes.axvline(seq_len, color=COLOURS[1], label=f"seq_len {seq_len:,}")
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.xaxis.set_minor_formatter("")
        axes.legend(frameon=False)
        return _image(figure)


def lines(series: dict[str, list[list[float]]], label: str, from_zero: bool = False) -> str:
    with matplotlib.rc_context(_STYLE):
        figure, axes = _figure("step", label)
        drawn = {
            name: axes.plot(
                *zip(*points, strict=True), color=COLOURS[i % len(COLOURS)], marker="." if len(points) < 40 else ""
            )[0]
            for i, (name, points) in enumerate(series.items())
            if points
        }
        if from_zero:
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        if len(series) > 1:
            axes.legend(drawn.values(), drawn.keys(), frameon=False)
        return _image(figure)


def shares(run: dict[str, Any]) -> str:
    """Stacked. The smallest sources are drawn as one."""
    with matplotlib.rc_context(_STYLE):
        figure, axes = _figure("tokens", "share")
        stages = [*run["shares"], {**run["shares"][-1], "from_tokens": run["tokens"]}]
        series = {name: [each["shares"][name] for each in stages] for name in run["passes"]}
        names = sorted(series, key=lambda name: -max(series[name]))
        shown, rest = (
            (names, []) if len(names) <= len(COLOURS) else (names[: len(COLOURS) - 1], names[len(COLOURS) - 1 :])
        )
        others = [[sum(each) for each in zip(*(series[name] for name in rest), strict=True)]] if rest else []
        starts = [each["from_tokens"] for each in stages]
        drawn = axes.stackplot(starts, *(series[name] for name in shown), *others, colors=COLOURS, step="post")
        axes.legend(
            drawn,
            [*shown, *[f"{len(rest)} others"] * bool(rest)],
            frameon=False,
            loc="upper left",
            bbox_to_anchor=(1, 1),
        )
        axes.margins(0)
        axes.yaxis.set_major_formatter("{x:.0%}")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        return _image(figure)


def _figure(x: str, y: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(4.6, 2.3), layout="constrained")
    return figure, figure.add_subplot(xlabel=x, ylabel=y)


def _image(figure: Figure) -> str:
    data = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # a name in a script that the font lacks
        figure.savefig(data, format="png", dpi=160)
    return "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()
