"""The manual's charts, from the figures of the areas `export` and `loss_by_size`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from .export import EXPORTS, RIVALS
from .loss_by_size import AUTO, INT4, LLAMA_CPP, LLM_COMPRESSOR

PANELS = (("times_cp", "Time, as a multiple of cp", "{:.2f}×"), ("megabytes", "Peak memory", "{:,.0f} MB"))
OURS, THEIRS = "#1f6feb", "#7d8590"
SERIES = {LLM_COMPRESSOR: (THEIRS, "s"), INT4: (OURS, "s"), LLAMA_CPP: (THEIRS, "o-"), AUTO: (OURS, "o-")}
Results = Sequence[Mapping[str, Any]]


def draw(results: Results, areas: Collection[str], folder: Path) -> None:
    """Write the chart of each of these areas that has one."""
    for area, chart in {"export": _time_and_memory, "loss_by_size": _loss_by_size}.items():
        if area in areas:
            with matplotlib.rc_context({"svg.hashsalt": "weightcast"}):
                chart(results).savefig(folder / f"{area}.svg", metadata={"Date": None, "Creator": None})


def _time_and_memory(results: Results) -> Figure:
    rows = [row for row in results if row["name"] in (*EXPORTS, *RIVALS)]
    colours = [THEIRS if row["name"] in RIVALS else OURS for row in rows]
    figure = Figure(figsize=(9, 0.9 + 0.3 * len(rows)), layout="constrained")
    for axes, (key, title, label) in zip(figure.subplots(1, 2, sharey=True), PANELS, strict=True):
        bars = axes.barh([row["name"] for row in rows], [row[key] for row in rows], color=colours)
        axes.bar_label(bars, fmt=label, padding=3)
        axes.set_title(title, loc="left")
        axes.set(xticks=[], xmargin=0.22, ylim=(len(rows) - 0.4, -0.6))
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def _loss_by_size(results: Results) -> Figure:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for series, (colour, marks) in SERIES.items():
        rows = [row for row in results if row["name"].startswith(series)]
        points = sorted((row["megabytes"], row["kl_divergence"], row["name"].partition(" / ")[2]) for row in rows)
        axes.plot([point[0] for point in points], [point[1] for point in points], marks, color=colour, label=series)
        if series == LLAMA_CPP:
            for size, loss, mix in points:
                axes.annotate(mix, (size, loss), (0, 7), textcoords="offset points", ha="center", color=colour, size=8)
    axes.set(yscale="log", xlabel="Size in MB", ylabel="KL divergence (lower is better)", xmargin=0.08)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_title("SmolLM2-135M-Instruct, on held-out text", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", frameon=False, fontsize=9)
    return figure
