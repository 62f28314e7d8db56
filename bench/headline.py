"""Draws the README's two charts from the recorded results.

python -m bench.headline [--out FOLDER]
"""

import json
from pathlib import Path

import typer
from matplotlib.figure import Figure

from agrikern.timing.measurement import PYTORCH
from bench.rivals import RUNTIMES

ROOT = Path(__file__).parent.parent
WON = "#2e7d32"
LOST = "#c62828"
GPU_RIVALS = (*PYTORCH, "compiled_graph")


def read(name):
    return json.loads((ROOT / f"bench/results/{name}.json").read_text("utf-8"))


def model_name(row):
    return row["case"].removeprefix("model/").removesuffix("-640")


def speedup(times, ours, rivals):
    return min(time for name, time in times.items() if name in rivals) / times[ours]


def draw(path, title, panels, **layout):
    """`panels` has each one's title, and its ratios by label."""
    bars = max(map(len, panels.values()))
    figure = Figure(figsize=(10, 1.5 + 0.27 * bars), layout="constrained")
    figure.suptitle(title, fontsize=11)
    all_axes = figure.subplots(1, len(panels), sharex=True, **layout)
    for axes, (heading, ratios) in zip(all_axes, panels.items(), strict=True):
        colours = [WON if ratio >= 1 else LOST for ratio in ratios.values()]
        drawn = axes.barh(list(ratios), list(ratios.values()), color=colours)
        axes.bar_label(drawn, fmt="%.2f×", padding=3, bbox={"color": "white", "pad": 0})
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(heading, fontsize=10)
        axes.set_ylim(bars - 0.5, -0.6)
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.3)
    figure.savefig(path, dpi=110)


def draw_cpu(path):
    rivals = read("rivals")
    training = read("training")["results"]
    panels = {
        "Frozen inference, over the fastest of\nOpenVINO, ONNX Runtime and PyTorch": {
            model_name(row): speedup(row["milliseconds"], "frozen", (*RUNTIMES, *PYTORCH))
            for row in rivals["results"]
        },
        "Training step,\nover the fastest PyTorch": {
            model_name(row): speedup(row["milliseconds"], "accelerated", PYTORCH)
            for row in training
        },
        "Training memory,\neager's over ours": {
            model_name(row): row["peak_megabytes"]["eager"] / row["peak_megabytes"]["ours"]
            for row in training
        },
    }
    machine = rivals["machine"] | {"level": rivals["machine"]["cpu kernels"].split()[0]}
    title = "agrikern {agrikern} on {cpu} ({level}), {threads} threads".format_map(machine)
    draw(path, f"{title}, {rivals['dtype']}", panels, sharey=True)


def worst_speedup(row, ours):
    """Over the case's runs, which had different rivals."""
    return min(speedup(times, ours, GPU_RIVALS) for times in row["runs"] if ours in times)


def draw_gpu(path):
    recorded = read("h100-0.2.0")
    inference = [row for row in recorded["models"] if row["mode"] == "inference"]
    training = [row for row in recorded["models"] if row["mode"] == "training"]
    steps = {"as called": "accelerated", "in a graph": "accelerated_graph"}
    panels = {
        "Frozen inference": {
            f"{model_name(row)}, batch {row['batch_size']}": worst_speedup(row, "frozen")
            for row in inference
        },
        "Training step, batch 16": {
            f"{model_name(row)}, {label}": worst_speedup(row, ours)
            for label, ours in steps.items()
            for row in training
        },
    }
    title = "agrikern {agrikern} on {gpu}".format_map(recorded["machine"])
    rivals = "Speed over the fastest PyTorch, with CUDA graphs and torch.compile"
    draw(path, f"{title}, {recorded['dtype']}\n{rivals}", panels)


def main(out: Path = ROOT / "docs"):
    draw_cpu(out / "speed-cpu.png")
    draw_gpu(out / "speed-gpu.png")


if __name__ == "__main__":
    typer.run(main)
