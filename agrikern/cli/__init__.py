"""The `agrikern` command."""

import sys

import typer

from agrikern.cli.bench import bench
from agrikern.cli.info import info
from agrikern.cli.verify import verify
from agrikern.runtime.backend import KernelError

app = typer.Typer(
    help="Fused kernels for agricultural YOLO detectors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (info, verify, bench):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="agrikern")
    except (ValueError, OSError, KernelError) as error:
        print(f"agrikern: {error}", file=sys.stderr)
        sys.exit(2)
