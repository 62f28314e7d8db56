"""Runs a program: gives each value a place in one list, and goes through the stages."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from agrikern.program.ir import SELF, Node, Program, Segment, Value, leaves
from agrikern.program.passes import segments
from agrikern.program.plan import ROOT, Context, PlacedNode, PlannedSegment, gatherer


def _builder(tree: Any, places: dict[Value, int]) -> Callable[[list[Any]], Any]:
    """Makes nested lists and tuples anew, from the values."""
    if isinstance(tree, Value):
        place = places[tree]
        return lambda values: values[place]
    cls = type(tree)
    if all(isinstance(branch, Value) for branch in tree):
        gather = gatherer([places[branch] for branch in tree])
        return lambda values: cls(gather(values))
    branches = [_builder(branch, places) for branch in tree]
    return lambda values: cls([build(values) for build in branches])


class OpaqueStage:
    def __init__(self, placed: PlacedNode, places: dict[Value, int]) -> None:
        self.nodes = [placed]
        self.op = placed.node.op
        # A program that is one unknown block calls a method of its own module.
        self.method = self.op.function if SELF in self.op.arguments else None
        self.calls_a_module = self.method is not None or isinstance(self.op.function, Value)
        self.path = self.op.function.name if isinstance(self.op.function, Value) else ""
        self.arguments = _builder(self.op.arguments, places)

    def module(self, values: list[Any]) -> nn.Module:
        return values[ROOT if self.method else self.nodes[0].operands[0]]

    def given(self, values: list[Any]) -> Sequence[Any]:
        """What that module is given."""
        return self.arguments(values)[1:] if self.method else self.arguments(values)

    def run(self, values: list[Any], context: Context) -> None:
        _, operands, outputs, dead = self.nodes[0]
        result = values[operands[0]](*self.arguments(values))
        if outputs:
            values[outputs[0] : outputs[-1] + 1] = result if len(outputs) > 1 else [result]
        for place in dead:
            values[place] = None


Stage = PlannedSegment | OpaqueStage


class Executable:
    """The values are None, the module, the guard's tensors, the inputs, and then all the rest."""

    def __init__(
        self, program: Program, tensor_count: int, modules: dict[Value, nn.Module]
    ) -> None:
        """`modules` are the children that nodes call."""
        self.program = program
        self.first_tensor = ROOT + 1
        self.first_input = self.first_tensor + tensor_count
        self.places = {value: self.first_tensor + i for value, i in program.weights.items()}
        self.places[SELF] = ROOT
        self._blank: list[Any] = [None] * self.first_input
        for value in program.inputs:
            self._place(value)
        for value, module in modules.items():
            self._blank[self._place(value)] = module
        self._modules = list(modules)
        for value in (value for node in program.nodes for value in node.outputs):
            self._place(value)  # a node's outputs lie side by side
        self.result_places = {self.places[x] for x in leaves(program.result)}

        last_use = {x: node for node in program.nodes for x in (*node.inputs, *node.outputs)}
        self._dying: dict[int, list[int]] = {}
        for value, node in last_use.items():
            if not value.name and self.places[value] not in self.result_places:
                self._dying.setdefault(id(node), []).append(self.places[value])
        self.stages = list(map(self._stage, segments(program)))
        self.result = _builder(program.result, self.places)

    def _place(self, operand: Any) -> int:
        """A constant gets one too, which holds it from the start."""
        if operand is None:
            return 0
        if not isinstance(operand, Value):
            self._blank.append(operand)
            return len(self._blank) - 1
        if operand not in self.places:
            self.places[operand] = len(self._blank)
            self._blank.append(None)
        return self.places[operand]

    def _placed(self, node: Node) -> PlacedNode:
        operands = list(map(self._place, node.op.operands()))
        outputs = list(map(self._place, node.outputs))
        return PlacedNode(node, operands, outputs, tuple(self._dying.get(id(node), ())))

    def _stage(self, part: Segment | Node) -> Stage:
        if isinstance(part, Node):
            return OpaqueStage(self._placed(part), self.places)
        nodes = list(map(self._placed, part.nodes))
        return PlannedSegment(nodes, self.inputs_of(nodes), self.places)

    def inputs_of(self, nodes: Sequence[PlacedNode]) -> list[int]:
        """The places that these nodes read but do not write, apart from weights and modules."""
        written = {place for placed in nodes for place in placed.outputs}
        read = (self.places[x] for placed in nodes for x in placed.node.inputs if not x.name)
        return [place for place in dict.fromkeys(read) if place not in written]

    def values(
        self, root: nn.Module, tensors: Sequence[Tensor], inputs: Sequence[Any]
    ) -> list[Any]:
        """For one call."""
        values = self._blank.copy()
        values[ROOT : self.first_input + len(inputs)] = (root, *tensors, *inputs)
        return values

    def replica_values(self, replica: nn.Module, inputs: Sequence[Any]) -> list[Any]:
        """For a DataParallel replica of the module, which has tensors and children of its own."""
        values = self.values(replica, [None] * (self.first_input - self.first_tensor), inputs)  # type: ignore[list-item]
        for value in (*self.program.weights, *self._modules):
            found: Any = replica
            for name in value.name.split("."):
                found = getattr(found, name)
            values[self.places[value]] = found
        return values
