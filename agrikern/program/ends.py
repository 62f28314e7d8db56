"""At inference, a span's first and last node run outside its graph, on the caller's tensors.

Then the input need not be copied into the graph's memory, nor the results out of it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from agrikern.ops.conv import Conv
from agrikern.program.executable import Executable, Stage
from agrikern.program.nodes import ToContiguous, is_fused
from agrikern.program.plan import Context, PlacedNode, PlannedSegment
from agrikern.runtime.maps import ALLOCATORS, storage_address

MIN_NODES = 3  # a replay costs about as much as launching so many


class Ends(NamedTuple):
    """What one call runs before and after its graph. Where one is None, tensors are copied."""

    # the call's inputs → the graph's one input
    first: Callable[[Sequence[Tensor]], Tensor] | None = None
    # the call's inputs, what the graph gave → the call's result
    last: Callable[[Sequence[Tensor], Any], Any] | None = None


NO_ENDS = Ends()


class Route:
    """A span's stages as the part in the graph and the ends around it, and what passes between."""

    def __init__(
        self,
        executable: Executable,
        stages: list[Stage],
        outputs: Sequence[int],
        *,
        with_first: bool = False,
        with_last: bool = False,
    ) -> None:
        """`outputs` are the places that the span must fill. An end that cannot be had is None."""
        self._executable = executable
        self.middle = stages
        self.first: Stage | None = None
        self.last: Stage | None = None
        self._inputs = self._graph_inputs = executable.inputs_of(_nodes(stages))
        self._outputs = self._graph_outputs = list(outputs)
        if with_first:
            self._split_first()
        if with_last:
            self._split_last()

    @property
    def cloned(self) -> list[int]:
        """The outputs that the graph writes, of which the caller gets copies."""
        return [place for place in self._outputs if place in self._graph_outputs]

    def _segment(self, nodes: list[PlacedNode]) -> Stage:
        return PlannedSegment(nodes, self._executable.inputs_of(nodes), self._executable.places)

    def _split_first(self) -> None:
        """Takes off a conv that alone reads the inputs, and whose result stays in the span."""
        stage, *others = self.middle
        conv, *rest = stage.nodes
        op = conv.node.op
        later = _nodes(self.middle)[1:]
        if (
            isinstance(op, Conv)
            and not (op.norm and op.norm.uses_batch_statistics)
            and self._executable.inputs_of(later) == conv.outputs
            and conv.outputs[0] not in self._outputs
        ):
            self.first = self._segment([conv])
            self.middle = [self._segment(rest), *others] if rest else others
            self._graph_inputs = conv.outputs

    def _split_last(self) -> None:
        """Takes off the last fused node, with the changes of layout after it."""
        *others, stage = self.middle
        ops = [placed.node.op for placed in stage.nodes]
        start = max((i for i, op in enumerate(ops) if not isinstance(op, ToContiguous)), default=0)
        rest = stage.nodes[:start]
        if not is_fused(ops[start]) or len(_nodes(others)) + len(rest) < MIN_NODES:
            return
        self.last = self._segment(stage.nodes[start:])
        self.middle = [*others, self._segment(rest)] if rest else others
        written = {place for placed in self.last.nodes for place in placed.outputs}
        needed = {*self._outputs, *self._executable.inputs_of(self.last.nodes)}
        self._graph_outputs = sorted(needed - written - set(self._inputs))

    def run_middle(self, values: list[Any], inputs: Sequence[Tensor], context: Context) -> Any:
        """Overwrites `values`."""
        _put(values, self._graph_inputs, inputs)
        for stage in self.middle:
            stage.run(values, context)
        return [values[place] for place in self._graph_outputs]

    def ends(self, values: list[Any], context: Context) -> Ends:
        """For one call."""

        def first(stage: Stage, inputs: Sequence[Tensor]) -> Tensor:
            own = values.copy()
            _put(own, self._inputs, inputs)
            stage.run(own, context)
            return own[self._graph_inputs[0]]

        def last(stage: Stage, inputs: Sequence[Tensor], from_graph: Sequence[Any]) -> Any:
            own = values.copy()
            _put(own, self._inputs, inputs)
            _put(own, self._graph_outputs, from_graph)
            stage.run(own, context)
            return [own[place] for place in self._outputs]

        return Ends(
            first=partial(first, self.first) if self.first else None,
            last=partial(last, self.last) if self.last else None,
        )


def _nodes(stages: Sequence[Stage]) -> list[PlacedNode]:
    return [placed for stage in stages for placed in stage.nodes]


def _put(values: list[Any], places: Sequence[int], given: Sequence[Any]) -> None:
    for place, x in zip(places, given, strict=True):
        values[place] = x


class _Allocations(TorchFunctionMode):
    """Lists the uninitialised tensors that are asked for. `fixed` replaces some, by position."""

    def __init__(self, fixed: dict[int, Tensor]) -> None:
        super().__init__()
        self.fixed = fixed
        self.given: list[Tensor] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in ALLOCATORS:
            fixed = self.fixed.get(len(self.given))
            if fixed is not None and _layout(fixed) == _layout(result):
                result = fixed
            self.given.append(result)
        return result


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype


class FixedResult:
    """Makes a planned node write its result to the same address on each call, for a graph to read.

    A plan asks for the same tensors in the same order each time, so the one that held the result is
    simply handed out again. A result that PyTorch allocates for itself, as cuDNN's is, is copied.
    """

    def __init__(self, run: Callable[[], Tensor]) -> None:
        run()  # planning allocates too
        with _Allocations({}) as allocations:
            self.result = run()
        given = enumerate(allocations.given)
        self._fixed = {i: x for i, x in given if storage_address(x) == storage_address(self.result)}

    def fill(self, run: Callable[[], Tensor]) -> None:
        with _Allocations(self._fixed):
            result = run()
        if result.data_ptr() != self.result.data_ptr():
            self.result.copy_(result)
