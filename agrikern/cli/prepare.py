import random
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from agrikern.cli.options import Overlap
from agrikern.cli.output import progress, say
from agrikern.detect.extras import need_extra

Csv = Annotated[
    Path | None, typer.Option(exists=True, dir_okay=False, help="The CSV of that split.")
]


def prepare(
    source: Annotated[
        Path,
        typer.Argument(
            exists=True, dir_okay=False, help="A data.yaml, or a Global Wheat Head CSV."
        ),
    ],
    out: Annotated[Path, typer.Option(help="A new folder for the dataset.")],
    tile: Annotated[
        int | None, typer.Option(min=32, help="Slice the photos into tiles of this many pixels.")
    ] = None,
    overlap: Overlap = 0.2,
    keep_empty: Annotated[
        float, typer.Option(min=0, max=1, help="The share of training tiles without a box to keep.")
    ] = 0.1,
    images: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="A CSV's photos. Default: its folder."),
    ] = None,
    val: Csv = None,
    test: Csv = None,
    val_share: Annotated[
        float, typer.Option(min=0, max=0.9, help="Of a CSV's photos, without --val.")
    ] = 0.2,
    seed: int = 0,
) -> None:
    """Write a YOLO dataset: tiles of large photos, or a converted Global Wheat Head CSV."""
    need_extra("detect")
    from agrikern.detect import wheat
    from agrikern.detect.dataset import Dataset, Split
    from agrikern.detect.preparation import Slicing, write_dataset

    if source.suffix.lower() in (".yaml", ".yml"):
        if not tile or images or val or test:
            raise ValueError(
                "a data.yaml needs --tile, and takes none of --images, --val and --test"
            )
        dataset = Dataset.read(source)
        names = dataset.names
        splits = {name: dataset.split(name) for name in dataset.entries}
        if not splits:
            raise ValueError(f"{source}: has no train, val or test split")
    else:
        files = {"train": source, "val": val, "test": test}
        names = wheat.NAMES
        splits, dropped = wheat.read_wheat({k: file for k, file in files.items() if file}, images)
        for sentence in dropped:
            say(sentence)
        samples, notes = splits["train"]
        if not val and val_share and len(samples) > 1:
            count = min(max(round(val_share * len(samples)), 1), len(samples) - 1)
            held = set(random.Random(seed).sample(range(len(samples)), count))
            splits["train"] = Split([s for i, s in enumerate(samples) if i not in held], notes)
            splits["val"] = Split([samples[i] for i in sorted(held)], Counter())
    slicing = Slicing(tile, overlap, keep_empty, seed) if tile else None
    for name, count in write_dataset(splits, names, out, slicing, progress).items():
        say(f"{name}: {splits[name]}" + (f", in {count} tiles" if tile else ""))
    say(f"Wrote {out / 'data.yaml'}.")
