"""The folders that commands write to. A new run never takes an old one's."""

import csv
import fcntl
import io
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from agrikern.models.storage import saved_at, write_atomically

LAST = "last.safetensors"
BEST = "best.safetensors"


def _named(folder: Path) -> Path:
    return folder if folder.name not in ("", "..") else folder.resolve()


def new_folder(wanted: Path) -> Path:
    """`wanted` itself, or else the first of `wanted-2`, `wanted-3`, ... that is free."""
    wanted = _named(wanted)
    wanted.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            # An empty folder is free too, to the one process that is first to mark it.
            if not folder.is_dir() or any(folder.iterdir()):
                continue
        try:
            (folder / ".agrikern").touch(exist_ok=False)
        except FileExistsError:
            continue
        return folder
    raise AssertionError


def runs_at(wanted: Path) -> list[Path]:
    """The runs with a checkpoint that `new_folder(wanted)` has made, the last one saved first."""
    wanted = _named(wanted)
    checkpoints = [
        checkpoint
        for checkpoint in sorted(wanted.parent.glob(f"*/{LAST}"))
        if re.fullmatch(rf"{re.escape(wanted.name)}(-\d+)?", checkpoint.parent.name)
    ]
    return [checkpoint.parent for checkpoint in sorted(checkpoints, key=saved_at, reverse=True)]


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """A record lock, unlike flock, does not pass to the loader's workers, which outlive a kill."""
    descriptor = os.open(folder / ".agrikern", os.O_CREAT | os.O_WRONLY, 0o666)
    try:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise ValueError(f"{folder}: another process is training this run") from None
        yield
    finally:
        os.close(descriptor)


def best_of(path: Path) -> Path:
    """The best checkpoint of a run's folder. Any other path is taken for a checkpoint."""
    if not path.is_dir():
        return path
    if not (path / BEST).is_file():
        raise ValueError(f"{path}: has no {BEST}, so it is no run, or has not finished an epoch")
    return path / BEST


def _cell(value: str | float) -> str:
    if isinstance(value, str):  # a spreadsheet would run text that starts as a formula does
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def write_csv(rows: Sequence[Mapping[str, str | float]], path: Path) -> None:
    """The last row names the columns: a resumed run's first epochs may lack some."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[-1]))
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    content = text.getvalue().encode(errors="backslashreplace")
    if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
        path.write_bytes(content)
    else:
        write_atomically(path.resolve(), content)
