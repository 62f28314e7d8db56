"""ultralytics starts its own DDP workers. Under `agrikern run`, they run under it too."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from agrikern.cli.import_hook import after_import
from agrikern.cli.imports import OPTION

LAUNCHER = "ultralytics.utils.dist"


def reach_ultralytics_workers(imports: Sequence[str]) -> None:
    ours = ["-m", "agrikern", *(f"{OPTION}={module}" for module in imports), "run"]

    def wrap() -> None:
        launcher: Any = sys.modules[LAUNCHER]
        generate = launcher.generate_ddp_command

        @functools.wraps(generate)
        def generate_ddp_command(*args: Any, **kwargs: Any) -> tuple[list[str], str]:
            command, script = generate(*args, **kwargs)  # torchrun, its options, and the script
            place = command.index(script)
            return [*command[:place], *ours, *command[place:]], script

        launcher.generate_ddp_command = generate_ddp_command

    after_import(LAUNCHER, wrap)
