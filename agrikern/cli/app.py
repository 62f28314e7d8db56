"""All the commands, and how their errors are shown."""

import sys
from typing import Annotated

import typer

from agrikern.cli.bench import bench
from agrikern.cli.export import export
from agrikern.cli.imports import OPTION, import_modules
from agrikern.cli.info import info
from agrikern.cli.output import say
from agrikern.cli.predict import predict
from agrikern.cli.prepare import prepare
from agrikern.cli.run import run
from agrikern.cli.train import train
from agrikern.cli.val import val
from agrikern.cli.verify import verify
from agrikern.runtime.backend import KernelError
from agrikern.runtime.machine import package_version

app = typer.Typer(
    help="Fused kernels for agricultural YOLO detectors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (info, verify, bench, train, val, predict, export, prepare):
    app.command()(command)
# Everything after the script's name is the script's own.
app.command(context_settings={"allow_interspersed_args": False})(run)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"agrikern {package_version('agrikern')}")
        raise typer.Exit


@app.callback()
def options(
    modules: Annotated[
        list[str] | None,
        typer.Option(
            OPTION,
            metavar="MODULE",
            help="First import this module or .py file, which registers blocks. May be repeated.",
        ),
    ] = None,
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    import_modules(modules or ())


def run_command() -> None:
    try:
        app(prog_name="agrikern")
    except (ValueError, OSError, KernelError) as error:
        say(f"agrikern: {error}", error=True)
        sys.exit(2)
