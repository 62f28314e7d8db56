"""What a matcher proposes, and what a proof yields."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from agrikern.recognize.scope import Scope


class Proven(NamedTuple):
    """A block's computation. As a proposal's variant, it is still to be proven."""

    kind: str | None  # what `explain` calls it
    emit: Callable[[Scope, Any], Any]  # adds its nodes, and gives their result
    size: tuple[int, int] | None = None  # of the only map that it holds for
    only_wires: bool = True  # False if it calls functions that no kind of block accounts for


class Seen(NamedTuple):
    """What one call of a block ran."""

    operations: Counter[str]  # ATen's names, without the in-place underscore
    calls_references: bool  # of `agrikern.ops`, as our own layers do


@dataclass(frozen=True)
class Proposal:
    """A block whose parameters have the shapes of a known kind."""

    operations: str  # the ones that this kind may run, apart from moving data
    shapes: Callable[[int, int, int], Any]  # of the argument, from a batch, a height and a width
    variants: Callable[[Seen], Iterable[Proven]]
    caches_grids: bool = False  # as the hosts' heads do, in lists that they refill for a new size
