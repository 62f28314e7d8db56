"""Groups a program's stages into spans, each of which is replayed as one pair of CUDA graphs."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from agrikern.program.ends import MIN_NODES, Route
from agrikern.program.executable import Executable, OpaqueStage, Stage
from agrikern.program.guard import Guard
from agrikern.program.ir import Refusal
from agrikern.program.plan import Context, gatherer, signature
from agrikern.program.replay import NOT_REPLAYED, Replayer
from agrikern.runtime.backend import is_plain

# Raises Refusal unless a graph can stand for calling this module, or this method of it, on these
# arguments. Adds what the call reads to the guard.
Inspect = Callable[[nn.Module, Any, Sequence[Any], Guard], None]

BYTES_PER_NODE = 8 << 20  # launching a node costs about as much as copying so much
MIN_DIRECT_BYTES = BYTES_PER_NODE
MAX_STRIKES = 3  # changes to what an unknown block reads, before it is left out of the graphs
MAX_VERDICTS = 256


class Spans:
    def __init__(self, executable: Executable, with_gradients: bool, inspect: Inspect) -> None:
        self.executable = executable
        self.with_gradients = with_gradients
        self.inspect = inspect
        self.excluded: dict[Stage, str] = {}  # from the graphs, each with the reason
        for stage in executable.stages:
            if isinstance(stage, OpaqueStage) and stage.op.is_observed:
                self.excluded[stage] = "it has hooks"
            elif not all(getattr(placed.node.op, "can_replay", True) for placed in stage.nodes):
                self.excluded[stage] = "SyncBatchNorm waits for other processes"
        self.parts = self._group()

    def _group(self) -> "list[Stage | Span]":
        parts: list[Stage | Span] = []
        for is_excluded, group in groupby(self.executable.stages, self.excluded.__contains__):
            stages = list(group)
            parts += stages if is_excluded else [Span(self, stages)]
        return parts

    def run(self, values: list[Any], context: Context) -> None:
        count = len(self.excluded)
        for part in self.parts:
            if isinstance(part, Span):
                part.run(values, context, self)
            else:
                part.run(values, context)
        if len(self.excluded) != count:
            self.parts = self._group()

    def describe(self) -> str:
        spans = [part for part in self.parts if isinstance(part, Span)]
        replayed = [span for span in spans if not span.replayer.refusal]
        recordings = sum(len(span.replayer.recordings) for span in spans)
        left_out = {
            stage: reason
            for stage, reason in self.excluded.items()
            if not isinstance(stage, OpaqueStage) or stage.calls_a_module
        }
        parts = "as a whole" if len(spans) == 1 and not left_out else f"in {len(replayed)} parts"
        lines = [
            f"replayed {parts}, {recordings} recordings so far" if replayed else "not replayed"
        ]
        for stage, reason in left_out.items():
            name = stage.path if isinstance(stage, OpaqueStage) else stage.nodes[0].node.block
            lines.append(f"{name or 'its forward'} is left out: {reason}")
        lines += [
            f"a part is left out: {span.replayer.refusal}" for span in spans if span not in replayed
        ]
        if any(span.has_unprofitable_signatures for span in spans):
            lines.append(
                "some calls are left out: copying their maps would cost more than it saves"
            )
        return "; ".join(lines)

    def drop(self, reason: str) -> bool:
        """Frees the graphs for good. False if there were none."""
        replayers = [part.replayer for part in self.parts if isinstance(part, Span)]
        had_graphs = any(replayer.recordings for replayer in replayers)
        for replayer in replayers if had_graphs else ():
            replayer.drop()
            replayer.refusal = reason
        return had_graphs


class Span:
    """Stages in a row that have no side effects."""

    def __init__(self, spans: Spans, stages: list[Stage]) -> None:
        executable = spans.executable
        nodes = [placed for stage in stages for placed in stage.nodes]
        read = dict.fromkeys(place for placed in nodes for place in placed.operands)
        self.stages = stages
        self.replayer = Replayer()
        self._dead = [place for placed in nodes for place in placed.dead]
        self._input_places = executable.inputs_of(nodes)
        self._weight_places = [
            place for place in read if executable.first_tensor <= place < executable.first_input
        ]
        written = [place for placed in nodes for place in placed.outputs]
        self._output_places = sorted(set(written) - set(self._dead))
        self._inputs = gatherer(self._input_places)
        self._weights = gatherer(self._weight_places)
        self._unknown = [s for s in stages if isinstance(s, OpaqueStage) and s.calls_a_module]
        self._guards: dict[OpaqueStage, Guard] = {}
        self._strikes = dict.fromkeys(self._unknown, 0)
        self._verdicts: dict[Hashable, bool] = {}  # whether replaying a signature pays
        route = partial(Route, executable, stages, self._output_places)
        infers = not spans.with_gradients
        self._copying_route = route(with_last=infers)
        self._direct_route = route(with_first=infers, with_last=infers)

        visible = set(executable.result_places)
        for stage in spans.excluded:
            visible.update(stage.nodes[0].operands if isinstance(stage, OpaqueStage) else ())
        if spans.with_gradients and visible.intersection(self._output_places).intersection(read):
            self.replayer.refusal = "other code sees a map whose gradient would stay in the graph"

    @property
    def has_unprofitable_signatures(self) -> bool:
        return not all(self._verdicts.values())

    def run(self, values: list[Any], context: Context, spans: Spans) -> None:
        inputs = self._inputs(values)
        replayer = self.replayer
        key = context.settings, signature(inputs)
        pays = self._verdicts.get(key)
        if pays is not False and not replayer.refusal and inputs and all(map(is_plain, inputs)):
            weights = [*self._weights(values), *self._unknown_tensors(values, spans)]
            if key in self._verdicts or not replayer.records_next(key):
                route = self._route(inputs)
                replayed = context._replace(is_host_bound=False)
                function = self._function(route, values, replayed)
                outputs = replayer(key, function, inputs, weights, route.ends(values, replayed))
                if outputs is not NOT_REPLAYED:
                    for place, output in zip(self._output_places, outputs, strict=True):
                        values[place] = output
                    for place in self._dead:
                        values[place] = None
                    return
            if key not in self._verdicts and replayer.records_next(key):
                self._run_and_judge(key, values, context, spans)
                return
        for stage in self.stages:
            stage.run(values, context)

    def _route(self, inputs: Sequence[Tensor]) -> Route:
        """The card idles while the host launches a first node, so a small input is copied instead.

        The last node is launched while the graph runs.
        """
        is_large = sum([x.nbytes for x in inputs]) >= MIN_DIRECT_BYTES
        return self._direct_route if is_large else self._copying_route

    def _unknown_tensors(self, values: list[Any], spans: Spans) -> list[Tensor]:
        """Those of the unknown blocks. If one of the blocks has changed, all are inspected anew."""
        tensors = []
        for stage, guard in self._guards.items():
            found = guard.tensors(stage.module(values))
            if found is None:
                self._strikes[stage] += 1
                if self._strikes[stage] >= MAX_STRIKES:
                    spans.excluded[stage] = "what its forward reads keeps changing"
                self._guards = {}
                self._verdicts = {}
                self.replayer.drop()
                return []
            tensors += found
        return tensors

    def _run_and_judge(
        self, key: Hashable, values: list[Any], context: Context, spans: Spans
    ) -> None:
        """The call before the recording."""
        route = self._route(self._inputs(values))
        copied = 0 if route.first else sum(x.nbytes for x in self._inputs(values))
        nodes = sum(len(stage.nodes) for stage in self.stages)
        is_pure = True
        for stage in self.stages:
            if isinstance(stage, OpaqueStage) and stage.calls_a_module:
                module = stage.module(values)
                nodes += sum(not part._modules for part in module.modules())
                guard = self._guards.setdefault(stage, Guard(module))
                try:
                    spans.inspect(module, stage.method, stage.given(values), guard)
                except Refusal as refusal:
                    spans.excluded[stage] = str(refusal)
                    is_pure = False
            stage.run(values, context)
        cloned = tree_leaves([values[place] for place in route.cloned])
        copied += sum(y.nbytes for y in cloned if isinstance(y, Tensor))
        pays = nodes >= MIN_NODES and copied <= nodes * BYTES_PER_NODE
        if len(self._verdicts) < MAX_VERDICTS:
            self._verdicts[key] = is_pure and (pays or not context.is_host_bound)

    def _function(self, route: Route, values: list[Any], context: Context) -> Callable[..., Any]:
        def function(inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Any:
            own = values.copy()
            given = iter(weights)
            for place, x in zip(self._weight_places, given, strict=False):
                own[place] = x
            with ExitStack() as stack:
                for guard in self._guards.values():
                    stack.enter_context(guard.holding(given))
                return route.run_middle(own, inputs, context)

        return function
