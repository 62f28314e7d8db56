from pathlib import Path
from typing import Annotated

import typer

from agrikern.cli.script import run_script


def run(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="Such as train.py.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own.")] = None,
) -> None:
    """Run a script unedited, with its models accelerated. Also: torchrun -m agrikern run ..."""
    run_script(str(script), arguments or [])
