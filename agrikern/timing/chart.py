"""A bar chart of speed-ups."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from agrikern.timing.measurement import Measurement, describe_shapes

COLOURS = {"inference": "#2e7d32", "training": "#f9a825"}


def draw_chart(measurements: Sequence[Measurement], title: str, path: Path) -> None:
    timed = [m for m in measurements if m.passed]
    figure = Figure(figsize=(8, 1.4 + 0.28 * len(timed)), layout="constrained")
    axes = figure.subplots()
    for mode, colour in COLOURS.items():
        if rows := [row for row, m in enumerate(timed) if m.mode == mode]:
            bars = axes.barh(rows, [timed[row].speedup for row in rows], color=colour, label=mode)
            axes.bar_label(bars, fmt="%.2f×", padding=3)
    axes.set_yticks(range(len(timed)), [f"{m.case}, {describe_shapes(m.shapes)}" for m in timed])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="speed-up over the fastest PyTorch in the same run", title=title)
    axes.invert_yaxis()
    axes.margins(x=0.12, y=0.02)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=130)
