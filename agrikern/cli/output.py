"""What the commands share: filters, progress, tables and JSON."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from agrikern.models.storage import write_atomically
from agrikern.runtime.machine import describe_machine

T = TypeVar("T")

Filters = Annotated[
    list[str] | None,
    typer.Argument(
        help="Parts of case names, such as op/conv or yolov5s, or model files. Default: all."
    ),
]
JsonPath = Annotated[
    Path | None, typer.Option("--json", help="Write the results to this file.", dir_okay=False)
]


def check_folders(*paths: Path | None) -> None:
    """Fails before the work, not after it."""
    for path in paths:
        if path and not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: the folder {path.parent} does not exist")


def printable(text: str) -> str:
    """Control characters in a name are shown, so that a terminal does not obey them."""
    return "".join(
        c if c.isprintable() or (c.isspace() and ord(c) > 160) else ascii(c)[1:-1] for c in text
    )


def say(text: str, error: bool = False) -> None:
    print(printable(text), file=sys.stderr if error else sys.stdout, flush=True)


@contextmanager
def _bar() -> Iterator[Progress]:
    """Shown on a terminal only. It has no refresh thread, which would take a core from the work."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        yield bar


def progress(items: Iterable[T], total: int | None, label: str) -> Iterator[T]:
    with _bar() as bar:
        yield from bar.track(items, total, description=label)


def with_progress(items: Sequence[T], label: Callable[[T], str]) -> Iterator[T]:
    """A bar on a terminal, and one line per new label in a log."""
    with _bar() as bar:
        task = bar.add_task("", total=len(items))
        last = None
        for done, item in enumerate(items):
            bar.update(task, completed=done, description=printable(label(item)), refresh=True)
            if bar.disable and label(item) != last:
                say(f"[{done + 1}/{len(items)}] {(last := label(item))}", error=True)
            yield item


def print_table(
    headers: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1, title: str = ""
) -> None:
    """The first `left` columns are text, and the others numbers. No cell is ever cut."""
    table = Table(
        box=box.SIMPLE_HEAD,
        title=title or None,
        title_justify="left",
        pad_edge=False,
        padding=(0, 0, 0, 1),
    )
    for i, header in enumerate(headers):
        table.add_column(header, justify="left" if i < left else "right")
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False, width=240).print(table)


def write_json(path: Path | None, **content: Any) -> None:
    if path:
        text = json.dumps({"machine": describe_machine(), **content}, indent=1, ensure_ascii=False)
        # A file name that is not UTF-8 holds lone surrogates, which this writes as JSON's escapes.
        encoded = f"{text}\n".encode(errors="backslashreplace")
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            path.write_bytes(encoded)
        else:
            write_atomically(path.resolve(), encoded)
