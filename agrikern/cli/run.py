import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer
from torch import nn

from agrikern.swap import explain
from agrikern.swap.watch import accelerating

NO_TRACE = "--no-trace"


def _say(text: str) -> None:
    if os.environ.get("RANK", "0") in ("0", "-1"):
        print(f"agrikern: {text}", file=sys.stderr, flush=True)


def run(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="Such as train.py.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own.")] = None,
) -> None:
    """Run a script unedited, with its models accelerated. Also: torchrun -m agrikern run ..."""
    sys.argv = [str(script), *(arguments or ())]
    sys.path.insert(0, str(script.resolve().parent))
    # YOLOv7's scripts trace by default, and a trace holds plain PyTorch ops.
    source = script.read_bytes()
    if b"TracedModel" in source and NO_TRACE.encode() in source and NO_TRACE not in sys.argv:
        sys.argv.append(NO_TRACE)
        _say(f"passing {NO_TRACE}, since a traced model runs no fused kernel")
    reports: list[object] = []

    def report(model: nn.Module) -> None:
        if not reports and (explanation := explain(model)).accelerated:
            reports.append(explanation)
            reasons = {explanation.classes[name]: why for name, why in explanation.skipped.items()}
            left = (f"\n  {cls}: {why}" for cls, why in reasons.items() if not hasattr(nn, cls))
            _say(explanation.summary() + "".join(left))

    try:
        with accelerating(report):
            runpy.run_path(str(script), run_name="__main__")
    except Exception:  # the script's own, so it gets its traceback
        traceback.print_exc()
        raise typer.Exit(1) from None
    if not reports:
        _say("the script called no model of its own that could be accelerated")
