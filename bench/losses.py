"""Compares the detection losses with a host's own, in value, gradient and time, on real labels.

    python bench/losses.py CHECKOUT LABELS [--seconds S] [--json FILE]

CHECKOUT is a copy of YOLOv5 or YOLOv7, and LABELS a folder of YOLO label files. As under mosaic,
each image of a batch gets the labels of four.
"""

import sys
from pathlib import Path

import torch
import typer

import agrikern
from agrikern import detect
from agrikern.cli.bench import Seconds
from agrikern.cli.output import JsonPath, print_table, write_json
from agrikern.detect.losses import DEFAULTS
from agrikern.timing import clock

BATCH = 16
SIZE = 640


def batch_of_labels(folder, classes):
    files = sorted(folder.glob("*.txt"))[: 4 * BATCH]
    rows = []
    for index, path in enumerate(files):
        labels = torch.tensor(list(map(float, path.read_text().split()))).view(-1, 5)
        corner = torch.tensor([index % 2, index // 2 % 2, 0, 0])
        owner = torch.full((len(labels), 1), index // 4), torch.randint(classes, (len(labels), 1))
        rows.append(torch.cat((*owner, (labels[:, 1:] + corner) / 2), 1))
    return torch.cat(rows)


def compare(theirs, name, classes, labels, seconds):
    model = agrikern.models.create("yolov7" if name.endswith("OTA") else "yolov5s", classes)
    model.hyp = DEFAULTS
    model.gr = 1.0
    levels = [
        torch.randn(BATCH, 3, SIZE // s, SIZE // s, 5 + classes, requires_grad=True)
        for s in (8, 16, 32)
    ]
    images = [torch.empty(BATCH, 3, SIZE, SIZE)] * name.endswith("OTA")
    targets = batch_of_labels(labels, classes)

    def runner(loss):
        def run():
            total, _ = loss(levels, targets, *images)
            return total.detach(), torch.autograd.grad(total, levels)

        return run

    runs = {
        "host": runner(getattr(theirs, name)(model)),
        "ours": runner(getattr(detect, name)(model)),
    }
    # On several threads, the hosts' writes to a cell that two targets share race each other.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    (value, grads), (our_value, our_grads) = (run() for run in runs.values())
    torch.set_num_threads(threads)
    times = clock.medians(runs, targets.device, seconds)
    return {
        "loss": name,
        "classes": classes,
        "targets": len(targets),
        "value error": float((our_value - value).abs() / value),
        "gradient error": max(
            float((a - b).norm() / b.norm()) for a, b in zip(our_grads, grads, strict=True)
        ),
        **{f"{who} ms": 1e3 * time for who, time in times.items()},
        "speed-up": times["host"] / times["ours"],
    }


def main(checkout: Path, labels: Path, seconds: Seconds = 2, json: JsonPath = None):
    sys.path.insert(0, str(checkout))
    threads = torch.get_num_threads()
    from utils import loss as theirs

    torch.set_num_threads(threads)
    torch.manual_seed(0)
    name = "ComputeLossOTA" if hasattr(theirs, "ComputeLossOTA") else "ComputeLoss"
    results = [compare(theirs, name, classes, labels, seconds) for classes in (1, 80)]
    cells = [
        [f"{x:.3g}" if isinstance(x, float) else str(x) for x in row.values()] for row in results
    ]
    print_table(list(results[0]), cells)
    write_json(json, results=results)


if __name__ == "__main__":
    typer.run(main)
