"""The README's chart: time against `cp` and peak memory, for each target and the other converters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from .export import EXPORTS, RIVALS

PANELS = (("times_cp", "Time, as a multiple of cp", "{:.2f}×"), ("megabytes", "Peak memory", "{:,.0f} MB"))


def draw(results: Sequence[Mapping[str, Any]], file: Path) -> None:
    rows = [row for row in results if row["name"] in (*EXPORTS, *RIVALS)]
    colours = ["#9aa3ad" if row["name"] in RIVALS else "#1f6feb" for row in rows]
    figure = Figure(figsize=(9, 0.9 + 0.3 * len(rows)), layout="constrained")
    for axes, (key, title, label) in zip(figure.subplots(1, 2, sharey=True), PANELS, strict=True):
        bars = axes.barh([row["name"] for row in rows], [row[key] for row in rows], color=colours)
        axes.bar_label(bars, fmt=label, padding=3)
        axes.set_title(title, loc="left")
        axes.set(xticks=[], xmargin=0.22, ylim=(len(rows) - 0.4, -0.6))
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.hashsalt": "weightcast"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None} if file.suffix == ".svg" else None)
