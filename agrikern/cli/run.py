from typing import Annotated

import typer

from agrikern.cli.script import find_script, run_script


def run(
    script: Annotated[
        str, typer.Argument(help="Such as train.py, or a Python command such as yolo.")
    ],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own.")] = None,
) -> None:
    """Run a script unedited, with its models accelerated. Also: torchrun -m agrikern run ..."""
    if not (path := find_script(script)):
        raise typer.BadParameter(
            f"{script!r} does not exist as a file, or as a Python command on PATH",
            param_hint="SCRIPT",
        )
    run_script(path, arguments or [])
