"""What the commands share: filters, progress, tables and JSON."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from agrikern.runtime.machine import describe_machine

T = TypeVar("T")

Filters = Annotated[
    list[str] | None,
    typer.Argument(help="Parts of case names, such as op/conv or yolov5s, or model files. Default: all."),
]
JsonPath = Annotated[
    Path | None, typer.Option("--json", help="Write the results to this file.", dir_okay=False)
]


def check_folders(*paths: Path | None) -> None:
    """Fails before the work, not after it."""
    for path in paths:
        if path and not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: the folder {path.parent} does not exist")


def with_progress(items: Sequence[T], label: Callable[[T], str]) -> Iterator[T]:
    """A bar on a terminal, and one line per new label in a log."""
    console, last = Console(stderr=True, markup=False, highlight=False), None
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    # No refresh thread: it would take a core from a benchmark.
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("", total=len(items))
        for done, item in enumerate(items):
            bar.update(task, completed=done, description=label(item), refresh=True)
            if not console.is_terminal and label(item) != last:
                console.print(f"[{done + 1}/{len(items)}] {(last := label(item))}")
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
        table.add_row(*row)
    Console(markup=False, highlight=False, width=240).print(table)


def write_json(path: Path | None, **content: Any) -> None:
    if path:
        text = json.dumps({"machine": describe_machine(), **content}, indent=1, ensure_ascii=False)
        path.write_text(f"{text}\n", encoding="utf-8")
