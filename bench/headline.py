"""Draws the README's chart from the recorded results.

python -m bench.headline
"""

import json
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent
# The title, the file of results, and the ratio that one of them gives.
PANELS = [
    (
        "Frozen inference,\nspeed over OpenVINO",
        "rivals",
        lambda r: r["milliseconds"]["openvino"] / r["milliseconds"]["frozen"],
    ),
    (
        "Training step,\nspeed over eager",
        "training",
        lambda r: r["milliseconds"]["eager"] / r["milliseconds"]["accelerated"],
    ),
    (
        "Training memory,\neager's over ours",
        "training",
        lambda r: r["peak_megabytes"]["eager"] / r["peak_megabytes"]["ours"],
    ),
]


def main():
    figure = Figure(figsize=(9, 2.7), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharex=True, sharey=True)
    for axes, (title, file, ratio) in zip(panels, PANELS, strict=True):
        results = json.loads((ROOT / f"bench/results/{file}.json").read_text())["results"]
        names = [r["case"].removeprefix("model/").removesuffix("-640") for r in results]
        bars = axes.barh(names, list(map(ratio, results)), color="#2e7d32")
        axes.bar_label(bars, fmt="%.2f×", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.2)
    panels[0].invert_yaxis()
    figure.savefig(ROOT / "docs/speed.png", dpi=110)


if __name__ == "__main__":
    main()
