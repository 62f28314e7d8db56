"""Joins recorded steps of a CPU plan into one native call, whose inner maps share one arena.

Python's work between kernels is serial, and on a small model it rivals the kernels' own.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agrikern.program.footprints import Footprint, Recording
from agrikern.runtime import native
from agrikern.runtime.maps import with_huge_pages

# A thread keeps its arena. Beside maps that need a larger one, Python's share is slight.
MAX_ARENA_BYTES = 128 << 20
CACHE_LINE = 64


@dataclass(eq=False)
class Buffer:
    """An input of the sequence, or an allocation within it."""

    footprint: Footprint
    place: int | None  # of an input
    first: int  # the first and last steps that use it
    last: int


class Location(NamedTuple):
    footprint: Footprint
    buffer: Buffer
    offset: int  # in bytes

    def tensor(self, owner: Tensor) -> Tensor:
        """Within this call's tensor for the buffer."""
        if self.footprint == self.buffer.footprint:
            return owner
        start = owner.storage_offset() + self.offset // owner.element_size()
        return owner.as_strided(self.footprint.shape, self.footprint.strides, int(start))


def place_in_arena(buffers: Iterable[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, the lowest that is free while it lives, and the arena's size."""
    offsets = {}
    size = 0
    live: list[tuple[int, int, int]] = []  # begin, end and last step
    for buffer in buffers:
        length = -((buffer.footprint.begin - buffer.footprint.end) // CACHE_LINE) * CACHE_LINE
        live = sorted(block for block in live if block[2] >= buffer.first)
        offset = 0
        for begin, end, _ in live:
            if offset + length <= begin:
                break
            offset = end
        offsets[buffer] = offset
        live.append((offset, offset + length, buffer.last))
        size = max(size, offset + length)
    return offsets, size


class SequenceBuilder:
    def __init__(self) -> None:
        self.steps: list[tuple[Any, list[Location]]] = []  # their calls, and what those address
        self.locations: dict[int, Location] = {}  # by place
        self.written: dict[int, Any] = {}  # and still live: each a Location, or a fixed value

    def add(self, recording: Recording, outputs: Sequence[int], dead: Sequence[int]) -> bool:
        """False, with nothing added, where addresses alone cannot tell the tensors apart."""
        step = len(self.steps)
        operands = {
            place: self.locations.get(place) or Location(x, Buffer(x, place, step, step), 0)
            for place, x in recording.operands.items()
        }
        allocated = [Location(x, Buffer(x, None, step, step), 0) for x in recording.allocations]
        regions = [*operands.values(), *allocated]
        # Two inputs that share memory now may not in the next call.
        if any(
            a.buffer is not b.buffer and a.footprint.overlaps(b.footprint)
            for a in operands.values()
            for b in operands.values()
        ):
            return False
        results = {}
        for place, result in zip(outputs, recording.results, strict=False):
            results[place] = _locate(result, regions) if type(result) is Footprint else result
            if results[place] is None and result is not None:
                return False

        self.steps.append((recording.calls, regions))
        self.locations |= operands
        self.locations |= {place: y for place, y in results.items() if type(y) is Location}
        self.written |= results
        for region in regions:
            region.buffer.last = step
        for place in dead:
            self.written.pop(place, None)
        return True

    def build(self) -> "NativeSequence | None":
        buffers = dict.fromkeys(region.buffer for _, regions in self.steps for region in regions)
        escaping = {y.buffer for y in self.written.values() if type(y) is Location}
        inputs = [buffer for buffer in buffers if buffer.place is not None]
        outputs = [buffer for buffer in buffers if buffer.place is None and buffer in escaping]
        numbers = {buffer: i for i, buffer in enumerate([*inputs, *outputs])}
        offsets, arena_bytes = place_in_arena(b for b in buffers if b not in numbers)
        if arena_bytes > MAX_ARENA_BYTES or not any(len(calls) for calls, _ in self.steps):
            return None
        sequence = native.library().Sequence()
        for calls, regions in self.steps:
            relocations = [
                (x.begin, x.end, numbers.get(buffer, -1) + 1, offsets.get(buffer, 0) + offset)
                for x, buffer, offset in regions
            ]
            sequence.extend(calls, relocations)
        return NativeSequence(
            calls=sequence,
            arena_bytes=arena_bytes,
            inputs=[buffer.place for buffer in inputs],
            outputs=[buffer.footprint for buffer in outputs],
            results=[
                (place, y, numbers[y.buffer] if type(y) is Location else None)
                for place, y in self.written.items()
            ],
        )


def _locate(result: Footprint, regions: Sequence[Location]) -> Location | None:
    for x, buffer, offset in regions:
        if x.begin <= result.begin and result.end <= x.end:
            return Location(result, buffer, offset + result.begin - x.begin)
    return None


@dataclass
class NativeSequence:
    """Reads its inputs from a plan's values, and writes there what later steps read."""

    calls: Any
    arena_bytes: int
    inputs: list[Any]  # their places
    outputs: list[Footprint]  # the allocations that outlive it
    results: list[tuple[int, Any, int | None]]  # place, Location or value, and number of its buffer

    def __call__(self, values: list[Any]) -> None:
        owners = list(map(values.__getitem__, self.inputs))
        for x in self.outputs:
            y = torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="cpu")
            owners.append(with_huge_pages(y))
        native.run_sequence(self.calls, list(map(Tensor.data_ptr, owners)), self.arena_bytes)
        for place, result, owner in self.results:
            values[place] = result if owner is None else result.tensor(owners[owner])
