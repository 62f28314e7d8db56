"""What the commands of the `detect` extra share."""

from pathlib import Path
from typing import Annotated

import typer

Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
ImageSize = Annotated[
    int | None,
    typer.Option(min=32, max=8192, help="The longer side. Default: as in training, or 640."),
]
Half = Annotated[
    bool, typer.Option("--half", help="Run in float16 on a GPU, or bfloat16 on a CPU.")
]
Out = Annotated[
    Path, typer.Option(help="The folder for the results. A number is added if it is taken.")
]
Overlap = Annotated[
    float,
    typer.Option(min=0, max=0.75, help="The least share that neighbouring tiles have in common."),
]
