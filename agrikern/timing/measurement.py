"""One row of a benchmark."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

PYTORCH = ("eager", "channels_last", "eager_graph", "channels_last_graph", "compiled")
OURS = ("accelerated", "accelerated_channels_last", "accelerated_graph", "frozen")


@dataclass(frozen=True)
class Measurement:
    case: str
    mode: str
    batch_size: int
    shapes: list[list[int]]  # of the inputs
    parity: str  # the worst finding
    passed: bool
    milliseconds: dict[str, float] = field(default_factory=dict)  # each contender's median
    spread: dict[str, float] = field(default_factory=dict)  # interquartile range over median
    rounds: int = 0
    floor_milliseconds: float | None = None
    bound: Literal["compute", "memory"] | None = None  # what sets the floor
    # The floor's FLOPs and bytes, over our fastest time.
    teraflops_per_second: float | None = None
    gigabytes_per_second: float | None = None
    peak_megabytes: dict[str, float] = field(default_factory=dict)

    def fastest(self, names: Collection[str]) -> str:
        timed = [name for name in self.milliseconds if name in names]
        return min(timed, key=self.milliseconds.__getitem__)

    def best(self, names: Collection[str]) -> float:
        return self.milliseconds[self.fastest(names)]

    @property
    def speedup(self) -> float:
        """Of our fastest contender over PyTorch's."""
        return self.best(PYTORCH) / self.best(OURS)

    @property
    def rate(self) -> str:
        """Of the resource that sets the floor."""
        if self.bound == "compute":
            return f"{self.teraflops_per_second:.3g} TFLOP/s"
        return f"{self.gigabytes_per_second:,.1f} GB/s"

    def __str__(self) -> str:
        title = f"{self.case}, {self.mode}, {describe_shapes(self.shapes)}"
        if not self.passed:
            return f"{title}: NOT PASSED: {self.parity}"
        lines = [f"{title}: {self.speedup:.2f}× the fastest PyTorch"]
        for name, time in self.milliseconds.items():
            lines.append(f"  {name:<20} {time:9.3f} ms, spread {self.spread[name]:.0%}")
        lines.append(f"  {'floor':<20} {self.floor_milliseconds:9.3f} ms; ours reach {self.rate}")
        return "\n".join(lines)


def describe_shapes(shapes: Sequence[Sequence[int]]) -> str:
    """The largest input, and how many others there are."""
    largest = "×".join(map(str, max(shapes, key=math.prod)))
    return largest if len(shapes) == 1 else f"{largest} +{len(shapes) - 1}"
