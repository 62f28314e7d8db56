"""The training curves, the precision-recall plot and the confusion matrix."""

import io
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from agrikern.detect.drawing import drawable
from agrikern.detect.metrics import CONFUSION_IOU, Scores
from agrikern.models.storage import write_atomically

PANELS = (
    ("box_loss", "val_box_loss"),
    ("obj_loss", "val_obj_loss"),
    ("cls_loss", "val_cls_loss"),
    ("precision", "recall"),
    ("map50", "map50_95"),
)
MAX_LEGEND = 20  # classes
MAX_MATRIX = 30  # classes. The rarer ones share a row and a column.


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
            values = [row.get(key, np.nan) for row in history]
            axes.plot([row["epoch"] for row in history], values, ".-", label=key)
        axes.set_xlabel("epoch")
        axes.legend()
    _save(figure, path)


def plot_precision_recall(scores: Scores, names: Sequence[str], path: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    recalls = np.linspace(0, 1, len(scores.mean.curve))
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


def plot_confusion(scores: Scores, names: Sequence[str], path: Path) -> None:
    """Each cell shows its count, and is shaded by its share of the row."""
    totals = Counter[int]()
    for pair, count in scores.confusion.items():
        totals.update({label: count for label in pair if label is not None})
    shown = sorted(label for label, _ in totals.most_common(MAX_MATRIX))
    ticks = [drawable(names[label], label)[:30] for label in shown]
    ticks += ["other classes", "background"] if len(totals) > len(shown) else ["background"]
    places = {label: place for place, label in enumerate(shown)} | {None: len(ticks) - 1}
    matrix = np.zeros((len(ticks), len(ticks)), dtype=int)
    for (labelled, detected), count in scores.confusion.items():
        matrix[places.get(labelled, len(shown)), places.get(detected, len(shown))] += count
    shares = matrix / matrix.sum(1, keepdims=True).clip(min=1)

    side = 4 + 0.4 * len(ticks)  # inches
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(matrix):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(matrix[row, column]), color=colour, ha="center", va="center")
    axes.set_xticks(range(len(ticks)), ticks, rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(len(ticks)), ticks, parse_math=False)
    title = f"At confidence {scores.confidence:.3f} and IoU {CONFUSION_IOU}"
    axes.set(xlabel="detected", ylabel="labelled", title=title)
    _save(figure, path)
