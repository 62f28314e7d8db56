from contextlib import nullcontext
from dataclasses import asdict, fields
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from agrikern.cli.options import Device, Out, need_detect_extra
from agrikern.cli.output import progress, say
from agrikern.detect import runs
from agrikern.detect.ranks import Ranks, joined
from agrikern.detect.recipe import Settings
from agrikern.models import NAMES, storage

Schedule = StrEnum("Schedule", ["linear", "cosine"])
BoxLoss = StrEnum("BoxLoss", ["ciou", "siou"])


def _option(text: str, default: object = None, **limits: Any) -> Any:
    """No default of its own, so that `--resume` can tell what was given."""
    return typer.Option(
        help=text, show_default=False if default is None else str(default), **limits
    )


def train(
    model: Annotated[
        str | None,
        typer.Argument(
            help="A model's name, a YAML or a checkpoint. With --resume, also a run's folder."
        ),
    ] = None,
    data: Annotated[Path | None, _option("The data.yaml.", exists=True, dir_okay=False)] = None,
    weights: Annotated[
        Path | None, _option("A checkpoint to start the matching rows from.", exists=True)
    ] = None,
    epochs: Annotated[int | None, _option("", Settings.epochs, min=1)] = None,
    image_size: Annotated[int | None, _option("", Settings.image_size, min=32, max=8192)] = None,
    batch_size: Annotated[
        int | None, _option("Over all devices.", Settings.batch_size, min=1)
    ] = None,
    learning_rate: Annotated[float | None, _option("", Settings.learning_rate, min=0)] = None,
    schedule: Annotated[Schedule | None, _option("", Settings.schedule)] = None,
    box_loss: Annotated[BoxLoss | None, _option("", "the model's, or ciou")] = None,
    focal_gamma: Annotated[
        float | None, _option("Above 0, focal loss.", Settings.focal_gamma, min=0)
    ] = None,
    amp: Annotated[bool | None, _option("Mixed precision: bfloat16 on a CPU.", "on a GPU")] = None,
    seed: Annotated[int | None, _option("", Settings.seed, min=0, max=2**63 - 1)] = None,
    device: Device = "auto",
    workers: Annotated[
        int | None, _option("Loader processes per device.", "by the cores", min=0)
    ] = None,
    out: Out = Path("runs/train"),
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the last whole epoch of the newest run.")
    ] = False,
) -> None:
    """Train a detector. For several GPUs or machines: torchrun -m agrikern train ..."""
    arguments = locals()
    given = {
        field.name: arguments[field.name]
        for field in fields(Settings)
        if arguments[field.name] is not None
    }
    for key in given.keys() & {"model", "data", "weights"}:
        given[key] = given[key] if given[key] in NAMES else str(Path(given[key]).absolute())
    need_detect_extra()
    from agrikern.detect.inference import pick_device

    with joined(pick_device(device)) as ranks:
        _train(given, ranks, workers=workers, out=out, resume=resume)


def _train(
    given: dict[str, Any], ranks: Ranks, workers: int | None, out: Path, resume: bool
) -> None:
    """The trainer holds the process group, and is released here, before the group is destroyed."""
    from agrikern.detect.training import Context, Trainer

    context = (
        Context(ranks, workers, say, progress)
        if ranks.leads
        else Context(ranks, workers, lambda _: None)
    )
    folder, stored = ranks.from_leader(lambda: _find_run(given, out) if resume else (None, None))
    if not stored and not {"model", "data"} <= given.keys():
        raise ValueError(
            f"found no run to resume at {out}" if resume else "train needs a model and --data"
        )
    trainer = Trainer(
        Settings(**(stored.training["settings"] if stored else given)), context, stored
    )
    folder = folder or ranks.from_leader(lambda: runs.new_folder(out))
    action = f"resuming after epoch {len(trainer.history)}" if stored else "training"
    context.say(f"{action} in {folder}")
    with runs.exclusive(folder) if ranks.leads else nullcontext():
        trainer.run(folder)
    if ranks.leads:
        best = max(reversed(trainer.history), key=lambda row: row["fitness"])
        say(
            f"best: epoch {best['epoch']}, mAP@0.5 {best['map50']:.3f}, "
            f"mAP@0.5:0.95 {best['map50_95']:.3f}, in {folder / runs.BEST}"
        )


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
    settings = asdict(Settings(**stored.training["settings"]))
    if "data" in given and not Path(settings["data"]).exists():  # it has moved
        stored.training["settings"]["data"] = settings["data"] = given["data"]
    for key, value in given.items():
        if value != settings[key]:
            raise ValueError(
                f"{folder} was started with {key.replace('_', ' ')} {settings[key]}, not {value}, "
                "and a resumed run keeps its settings"
            )
    return folder, stored
