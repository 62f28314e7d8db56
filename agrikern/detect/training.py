"""Starts or resumes a run of training."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, fields
from os import PathLike
from pathlib import Path
from typing import Any

from agrikern.detect import runs
from agrikern.detect.networks import pick_device
from agrikern.detect.ranks import joined
from agrikern.detect.recipe import Settings, as_json
from agrikern.detect.trainer import Context, Trainer, without_progress
from agrikern.models import storage
from agrikern.models.catalog import is_name
from agrikern.ops.box_loss.reference import KINDS


@dataclass(frozen=True)
class Run:
    folder: Path
    history: list[dict[str, float]]  # the rows of results.csv

    @property
    def checkpoint(self) -> Path:
        return self.folder / runs.BEST

    @property
    def best(self) -> dict[str, float]:
        """The row of the epoch that `checkpoint` is from."""
        return max(reversed(self.history), key=lambda row: row["fitness"])


def train(
    model: str | PathLike[str] | None = None,
    data: str | PathLike[str] | None = None,
    *,
    out: str | PathLike[str] = "runs/train",
    resume: bool = False,
    device: str = "auto",
    workers: int | None = None,
    say: Callable[[str], None] = print,
    progress: Callable[[Iterable[Any], int, str], Iterable[Any]] = without_progress,
    **settings: Any,
) -> Run:
    """Trains a model's name, a YAML or a checkpoint on a data.yaml, as `agrikern train` does.

    `settings` are the fields of `Settings`, and None leaves one at its default. `say` gets each
    line of the log, and `progress` wraps an epoch's batches, with their count and a label.
    """
    known = [field.name for field in fields(Settings)]
    if unknown := settings.keys() - known:
        raise TypeError(f"train has no setting {min(unknown)!r}; they are {', '.join(known)}")
    given = {"model": model, "data": data, **settings}
    given = {key: value for key, value in given.items() if value is not None}
    for key in given.keys() & {"model", "data", "weights"}:
        if key != "model" or not is_name(given[key]):
            given[key] = str(Path(given[key]).absolute())
    with joined(pick_device(str(device))) as ranks:
        context = Context(ranks, workers, say=lambda _: None)
        if ranks.leads:
            context = Context(ranks, workers, say=say, progress=progress)
        return _run(given, context, out=Path(out), resume=resume)


def _run(given: dict[str, Any], context: Context, out: Path, resume: bool) -> Run:
    """The trainer holds the process group, and is released here, before the group is destroyed."""
    ranks = context.ranks
    folder, stored = ranks.from_leader(lambda: _find_run(given, out) if resume else (None, None))
    if stored:
        settings = stored.training["settings"]
        if callable(given.get("box_loss")):
            settings = settings | {"box_loss": given["box_loss"]}
    elif {"model", "data"} <= given.keys():
        settings = given
    else:
        raise ValueError(
            f"found no run to resume at {out}" if resume else "train needs a model and --data"
        )
    trainer = Trainer(Settings(**settings), context, stored)
    folder = folder or ranks.from_leader(lambda: runs.new_folder(out))
    action = f"resuming after epoch {len(trainer.history)}" if stored else "training"
    context.say(f"{action} in {folder}")
    with runs.exclusive(folder) if ranks.leads else nullcontext():
        trainer.run(folder)
    run = Run(folder=folder, history=ranks.from_leader(lambda: trainer.history))
    context.say(
        f"best: epoch {run.best['epoch']}, mAP@0.5 {run.best['map50']:.3f}, "
        f"mAP@0.5:0.95 {run.best['map50_95']:.3f}, in {run.checkpoint}"
    )
    return run


def _find_run(given: dict[str, Any], out: Path) -> tuple[Path | None, storage.Stored | None]:
    """The run that the model argument names, or else the newest at `out`."""
    named = Path(given.get("model", ""))
    folder = named.parent if named.name == runs.LAST else named
    if named.is_absolute() and (folder / runs.LAST).is_file():
        given = {key: value for key, value in given.items() if key != "model"}
    elif found := runs.runs_at(out):
        folder = found[0]
    else:
        return None, None
    stored = storage.read(folder / runs.LAST)
    if not stored.training:
        raise ValueError(f"{folder / runs.LAST}: holds weights only, and no run to resume")
    settings = stored.training["settings"]
    if "data" in given and not Path(settings["data"]).exists():  # it has moved
        settings["data"] = given["data"]
    for key, value in as_json(given).items():
        if value != (started_with := settings.get(key, getattr(Settings, key, None))):
            raise ValueError(
                f"{folder} was started with {key.replace('_', ' ')} {started_with}, not {value}, "
                "and a resumed run keeps its settings"
            )
    if settings.get("box_loss") not in (None, *KINDS) and not callable(given.get("box_loss")):
        raise ValueError(
            f"{folder} was started with the box loss {settings['box_loss']}. Pass that function "
            "again: agrikern.detect.train(folder, resume=True, box_loss=...)"
        )
    return folder, stored
