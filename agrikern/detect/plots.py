"""The training curves and the precision-recall plot."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from agrikern.detect.metrics import Scores
from agrikern.detect.prediction import drawable
from agrikern.models.storage import write_atomically

PANELS = (
    ("box_loss",),
    ("obj_loss",),
    ("cls_loss",),
    ("precision", "recall"),
    ("map50", "map50_95"),
)
MAX_LEGEND = 20  # classes


def _save(figure: Figure, path: Path) -> None:
    figure.savefig(content := io.BytesIO(), format="png", dpi=90)
    write_atomically(path, content.getvalue())


def plot_curves(history: Sequence[Mapping[str, float]], path: Path) -> None:
    figure = Figure(figsize=(16, 3.2))
    margins = {"left": 0.04, "right": 0.99, "bottom": 0.15, "wspace": 0.28}
    for axes, keys in zip(
        figure.subplots(1, len(PANELS), gridspec_kw=margins), PANELS, strict=True
    ):
        for key in keys:
            axes.plot(
                [row["epoch"] for row in history], [row[key] for row in history], ".-", label=key
            )
        axes.set_xlabel("epoch")
        axes.legend()
    _save(figure, path)


def plot_precision_recall(scores: Scores, names: Sequence[str], path: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes, recalls = figure.subplots(), np.linspace(0, 1, len(scores.mean.curve))
    lines = axes.plot(recalls, scores.mean.curve, color="black", linewidth=2.5)
    labels = [f"all {scores.mean.ap50:.3f}"]
    for score in scores.classes if len(scores.classes) > 1 else ():
        lines += axes.plot(recalls, score.curve, linewidth=1)
        labels.append(f"{drawable(score.name, names.index(score.name))} {score.ap50:.3f}")
    axes.set(
        xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02), title="AP at IoU 0.5"
    )
    shown = 1 if len(labels) > MAX_LEGEND + 1 else len(labels)
    for text in figure.legend(lines[:shown], labels[:shown], loc="outside right upper").get_texts():
        text.set_parse_math(False)
    _save(figure, path)
