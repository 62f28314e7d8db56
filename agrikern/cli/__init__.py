"""The `agrikern` command."""

import os
import sys

from agrikern.cli.script import run_script


def main() -> None:
    # A script must start before the commands import PyTorch, and its exceptions and interrupts
    # must reach the interpreter. So typer sees `run` only to print its help or a usage error.
    match sys.argv[1:]:
        case ["run", "--", script, *arguments] | ["run", script, *arguments] if os.path.isfile(
            script
        ):
            run_script(script, arguments)
        case _:
            from agrikern.cli.app import run_command

            run_command()
