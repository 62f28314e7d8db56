from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from agrikern import detect
from agrikern.cli.options import Device, Out
from agrikern.cli.output import progress, say
from agrikern.detect.recipe import Settings
from agrikern.models.catalog import NAMES

Schedule = StrEnum("Schedule", ["linear", "cosine"])
BoxLoss = StrEnum("BoxLoss", ["ciou", "siou"])


def _option(text: str, default: object = None, **limits: Any) -> Any:
    """No default of its own, so that `--resume` can tell what was given."""
    return typer.Option(
        help=text, show_default=False if default is None else str(default), **limits
    )


def train(
    model: Annotated[
        str | None,
        typer.Argument(
            help=f"One of {', '.join(NAMES)}; such a name with changes, as in "
            "yolov5s+ghost+cbam; a YAML; or a checkpoint. With --resume, also a run's folder."
        ),
    ] = None,
    data: Annotated[Path | None, _option("The data.yaml.", exists=True, dir_okay=False)] = None,
    weights: Annotated[
        Path | None, _option("A checkpoint to start the matching rows from.", exists=True)
    ] = None,
    epochs: Annotated[int | None, _option("", Settings.epochs, min=1)] = None,
    image_size: Annotated[int | None, _option("", Settings.image_size, min=32, max=8192)] = None,
    batch_size: Annotated[
        int | None, _option("Over all devices.", Settings.batch_size, min=1)
    ] = None,
    learning_rate: Annotated[float | None, _option("", Settings.learning_rate, min=0)] = None,
    schedule: Annotated[Schedule | None, _option("", Settings.schedule)] = None,
    box_loss: Annotated[BoxLoss | None, _option("", "the model's, or ciou")] = None,
    focal_gamma: Annotated[
        float | None, _option("Above 0, focal loss.", Settings.focal_gamma, min=0)
    ] = None,
    amp: Annotated[bool | None, _option("Mixed precision: bfloat16 on a CPU.", "on a GPU")] = None,
    seed: Annotated[int | None, _option("", Settings.seed, min=0, max=2**63 - 1)] = None,
    device: Device = "auto",
    workers: Annotated[
        int | None, _option("Loader processes per device.", "by the cores", min=0)
    ] = None,
    out: Out = Path("runs/train"),
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the last whole epoch of the newest run.")
    ] = False,
) -> None:
    """Train a detector. For several GPUs or machines: torchrun -m agrikern train ..."""
    detect.train(**locals(), say=say, progress=progress)
