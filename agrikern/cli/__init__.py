"""The `agrikern` command."""

import sys

from agrikern.cli.imports import split_imports
from agrikern.cli.script import find_script, run_script


def main() -> None:
    # A script must start before the commands import PyTorch, and its exceptions and interrupts
    # must reach the interpreter. So typer sees `run` only to print its help or a usage error.
    imports, command = split_imports(sys.argv[1:])
    match command:
        case ["run", "--", name, *arguments] | ["run", name, *arguments] if script := find_script(
            name
        ):
            run_script(script, arguments, imports)
        case _:
            from agrikern.cli.app import run_command

            run_command()
