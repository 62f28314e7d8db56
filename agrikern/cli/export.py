from pathlib import Path
from typing import Annotated

import typer

from agrikern.cli.options import ImageSize
from agrikern.cli.output import say
from agrikern.detect.export import export_onnx


def export(
    checkpoint: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="Ours, YOLOv5's or YOLOv7's.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="The .onnx to write. Default: beside the checkpoint."),
    ] = None,
    image_size: ImageSize = None,
) -> None:
    """Write standard ONNX for any batch and image size, checked in ONNX Runtime."""
    if out is None:
        out = checkpoint.with_suffix(".onnx")
        if out.exists() and out != checkpoint:
            raise ValueError(f"{out} exists already; to replace it, name it with --out")
    say(f"Exporting {checkpoint}. A large model takes a minute.", error=True)
    error = export_onnx(checkpoint, out, image_size=image_size)
    say(f"Wrote {out}. In ONNX Runtime at two sizes, it agrees with the model to {error:.1e}.")
