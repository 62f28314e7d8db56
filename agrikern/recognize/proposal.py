"""What a matcher proposes, and what a proof yields."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from agrikern.recognize.scope import Scope

TRIAL_SIZES = ((2, 5, 8), (2, 6, 6), (2, 7, 3))  # batch, height and width


class Proven(NamedTuple):
    """A block's computation. As a proposal's variant, it is still to be proven."""

    kind: str | None  # what `explain` calls it
    emit: Callable[[Scope, Any], Any]  # adds its nodes, and gives their result
    size: tuple[int, int] | None = None  # of the only map that it holds for
    only_wires: bool = True  # False if it calls functions that no kind of block accounts for


class Seen(NamedTuple):
    """What one call of a block ran."""

    # ATen's names, without the in-place underscore. A hardtanh on [0, 6] also counts as a relu6.
    operations: Counter[str]
    calls_references: bool  # of `agrikern.ops`, as our own layers do
    casts_to_float32: bool  # a head's floats, with `.float()`


@dataclass(frozen=True)
class Proposal:
    """A block whose parameters have the shapes of a known kind."""

    operations: str  # the ones that this kind may run, apart from moving data
    shapes: Callable[[int, int, int], Any]  # of the argument, from a batch, a height and a width
    variants: Callable[[Seen], Iterable[Proven]]
    caches_grids: bool = False  # as the hosts' heads do, in lists that they refill for a new size
    caches: frozenset[str] = frozenset()  # attributes that hold such grids, or their size
    has_one_size: bool = False  # `shapes` gives one height and width, whatever it is asked for
    # Puts small modules in the place of children that the variants only call, in the proof's copy.
    simplify: Callable[[nn.Module], None] | None = None
    limit: int | None = None  # sizes may be compared with it, and the trials lie on both sides
