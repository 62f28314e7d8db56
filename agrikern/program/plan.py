"""Plans: a segment's nodes with every check and choice settled, for one signature of its inputs."""

import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from agrikern.ops import recompute
from agrikern.ops.dispatch import Choice, current_log, record_choices
from agrikern.ops.operation import Run
from agrikern.ops.weight_cast import WeightCast
from agrikern.program.footprints import Recording, record
from agrikern.program.guard import is_scalar
from agrikern.program.ir import Node, Value, substitute
from agrikern.program.nodes import PyTorchNode, is_fused
from agrikern.program.sequence import SequenceBuilder
from agrikern.program.weights import live_filter, weights_to_cast
from agrikern.runtime import native
from agrikern.runtime.backend import is_plain, needs_reference

MAX_PLANS = 64  # of one segment; the oldest goes first
ROOT = 1  # the place of the program's module among the values. Place 0 holds None.
HOST_BOUND = "the call is not replayed, and launching kernels for so small a map would take longer"

# While a CUDA graph is recorded: the plans that ran, whose constants the graph reads by address.
plans_in_use: ContextVar[list[Any] | None] = ContextVar("plans_in_use", default=None)


class Context(NamedTuple):
    """What a plan depends on besides its inputs."""

    settings: tuple[Any, ...]
    is_host_bound: bool  # on a GPU and not replayed, so that the host's time is what counts
    joins_calls: bool = False  # on the CPU without gradients, where kernels can run as a sequence


class Step(NamedTuple):
    run: Run
    gather: Callable[[list[Any]], Sequence[Any]]  # its operands, from the values
    target: int | slice
    dead: tuple[int, ...]  # the places that nothing reads later


class Plan(NamedTuple):
    steps: list[Step]
    choices: list[Choice]
    joined: list[Step]  # those that sequences replace, which hold the constants that they address


def gatherer(places: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def signature(inputs: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        [
            (x.shape, x.stride(), x.dtype, x.device, x.requires_grad) if is_plain(x) else _form(x)
            for x in inputs
        ]
    )


def _form(x: Any) -> Any:
    """Of a size, of what an opaque node gave, or of a tensor of another class."""
    if isinstance(x, list | tuple):
        return type(x), signature(x)
    if isinstance(x, Tensor) and not x.is_nested:
        return type(x), x.shape, x.dtype, x.device
    return type(x), x if is_scalar(x) else None


class PlacedNode(NamedTuple):
    """A node whose values have their places."""

    node: Node
    operands: list[int]
    outputs: list[int]
    dead: tuple[int, ...]


class PlannedSegment:
    """Runs a segment. The first call with a signature plans each node just before it runs."""

    def __init__(
        self, nodes: list[PlacedNode], inputs: list[int], places: dict[Value, int]
    ) -> None:
        self.nodes = nodes
        self._inputs = gatherer(inputs)
        self._places = places
        self._plans: dict[Any, Plan] = {}

    def run(self, values: list[Any], context: Context) -> None:
        key = context, signature(self._inputs(values))
        plan = self._plans.get(key)
        size = len(values)
        if plan is None:
            plan = self._plan(values, context)
            kept = list(self._plans.items())[1 - MAX_PLANS :]
            self._plans = dict([*kept, (key, plan)])
        else:
            for run, gather, target, dead in plan.steps:
                values[target] = run(*gather(values))
                for place in dead:
                    values[place] = None
        del values[size:]
        if (log := current_log()) is not None:
            log += plan.choices
        if (in_use := plans_in_use.get()) is not None:
            in_use.append(plan)

    def _plan(self, values: list[Any], context: Context) -> Plan:
        plan = Plan([], [], [])
        copies = self._plan_cast(plan, values, context)
        recordings: list[Recording | None] = [None] * len(plan.steps)
        for node, operands, outputs, dead in self.nodes:
            copy = copies.get(live_filter(node.op))
            gather = gatherer(operands if copy is None else [copy, *operands[1:]])
            with record_choices() as choices:
                run = self._choose(node, values, gather(values), context)
            block = weakref.ref(values[ROOT].get_submodule(node.block))
            plan.choices.extend(choice._replace(block=block) for choice in choices)
            call = partial(run, *gather(values))
            if context.joins_calls and copy is None and native.is_loaded():
                variables = {self._places[x]: values[self._places[x]] for x in node.inputs}
                result, recording = record(call, variables, len(outputs))
                del variables
            else:
                result = call()
                recording = None
            recordings.append(recording)
            # A node that was asked for a recipe gives none where that would not pay.
            is_several = len(outputs) > 1 and isinstance(result, tuple)
            target = slice(outputs[0], outputs[-1] + 1) if is_several else outputs[0]
            values[target] = result
            del result, call
            for place in dead:
                values[place] = None
            plan.steps.append(Step(run, gather, target, dead))
        return _with_sequences(plan, recordings) if any(recordings) else plan

    def _plan_cast(self, plan: Plan, values: list[Any], context: Context) -> dict[Any, int]:
        """A first step that appends the convs' weights to the values, each as its conv reads it.

        Gives the places of those copies. A call that is not replayed leaves each weight to its own
        conv, so that DDP can reduce the first gradients while the others are computed.
        """
        ops = [] if context.is_host_bound else [placed.node.op for placed in self.nodes]
        strides = weights_to_cast(ops, lambda weight: values[self._places[weight]])
        if not strides:
            return {}
        gather = gatherer([self._places[weight] for weight in strides])
        cast = WeightCast(gather(values), list(strides.values()))
        first = len(values)
        plan.steps.append(Step(cast, gather, slice(first, None), ()))
        values += cast(*gather(values))
        return {weight: first + i for i, weight in enumerate(strides)}

    def _choose(
        self, node: Node, values: list[Any], operands: Sequence[Any], context: Context
    ) -> Run:
        """The reference serves whatever the kernels do not, and raises as PyTorch would."""
        op = substitute(node.op, lambda value: values[self._places[value]])
        if live_filter(node.op):
            op = replace(op, filter=op.filter._replace(weight=operands[0]))
        if isinstance(op, PyTorchNode):
            return op.plan() or node.op.reference
        if needs_reference(*operands):
            return node.op.reference
        try:
            op.check()
        except (TypeError, ValueError) as error:
            return _left_to_pytorch(node, str(error))
        largest = max(
            (x.numel() for x in map(values.__getitem__, self._maps(node)) if isinstance(x, Tensor)),
            default=0,
        )
        if context.is_host_bound and not op.saves_launches and largest < recompute.MIN_GPU_ELEMENTS:
            return _left_to_pytorch(node, HOST_BOUND)
        return op.plan() or node.op.reference

    def _maps(self, node: Node) -> list[int]:
        return [self._places[x] for x in node.inputs if not x.is_weight]


def _with_sequences(plan: Plan, recordings: Sequence[Recording | None]) -> Plan:
    """Each run of recorded steps becomes one."""
    result = Plan([], plan.choices, [])
    builder = SequenceBuilder()
    pending: list[Step] = []
    for step, recording in zip([*plan.steps, None], [*recordings, None], strict=True):
        if step and recording and builder.add(recording, _targets(step), step.dead):
            pending.append(step)
            continue
        if sequence := builder.build():
            dead = tuple(place for done in pending for place in done.dead)
            # It is given all the values, and its None goes to place 0.
            result.steps.append(Step(sequence, lambda values: (values,), 0, dead))
            result.joined.extend(pending)
        else:
            result.steps.extend(pending)
        if step:
            result.steps.append(step)
        builder = SequenceBuilder()
        pending = []
    return result


def _targets(step: Step) -> Sequence[int]:
    target = step.target
    return range(target.start, target.stop) if isinstance(target, slice) else [target]


def _left_to_pytorch(node: Node, reason: str) -> Run:
    if is_fused(node.op) and (log := current_log()) is not None:
        log.append(Choice(node.op.name, "reference", reason))
    return node.op.reference
