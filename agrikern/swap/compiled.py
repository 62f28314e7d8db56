"""Compiles a module's forward into a program, for one kind of call."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from agrikern.program.builder import Builder
from agrikern.program.executable import Executable, OpaqueStage
from agrikern.program.guard import Guard
from agrikern.program.ir import SELF, Program, Refusal
from agrikern.program.nodes import Opaque, is_fused
from agrikern.program.passes import Options, optimize
from agrikern.program.passes.barriers import insert_barriers
from agrikern.program.passes.constants import Constants
from agrikern.program.spans import Spans
from agrikern.recognize.inline import Inliner
from agrikern.recognize.inspection import inspect
from agrikern.recognize.modules import FLAG, Method
from agrikern.recognize.proofs import recognize
from agrikern.recognize.scope import Compilation, Scope
from agrikern.runtime import cuda_graphs
from agrikern.runtime.backend import without_autocast
from agrikern.runtime.maps import is_channels_last


class Snapshot(dict[int, tuple[Tensor, Tensor]]):
    """The flag of a frozen model's blocks. By id: each cast tensor, and its earlier value."""

    def __bool__(self) -> bool:
        return True

    def original(self, tensor: Tensor) -> Tensor:
        return self.get(id(tensor), (None, tensor))[1].detach().to(tensor.device)


class CallKind(NamedTuple):
    """What a program depends on, besides the facts in its guard."""

    method: Method
    cls: type
    arity: int | None  # the length of the list that it is given, or None for one map
    training: bool
    with_gradients: bool
    autocast: torch.dtype | None = None
    channels_last: bool = False  # the input
    # The input's. They tell when a host has cast or moved a frozen model.
    dtype: torch.dtype | None = None
    device: torch.device | None = None


@dataclass
class Compiled:
    guard: Guard
    executable: Executable
    spans: Spans
    size: tuple[int, int] | None  # of the only map that the program holds for
    has_kernels: bool
    kinds: dict[str, str] = field(default_factory=dict)  # of the fused blocks, by path
    refusals: dict[str, str] = field(default_factory=dict)  # why the others run their own code

    @property
    def opaque(self) -> list[str]:
        """The paths of the modules that the program calls. An empty one is its own."""
        stages = [stage for stage in self.executable.stages if isinstance(stage, OpaqueStage)]
        return [stage.path for stage in stages if stage.calls_a_module]

    @property
    def is_recognised(self) -> bool:
        return "" not in self.opaque


def compile_block(block: nn.Module, kind: CallKind) -> Compiled:
    guard = Guard(block)
    inliner = Inliner(recognize)
    builder = Builder(kind.arity or 1)
    compilation = Compilation(builder, guard, kind.autocast, inliner.call, _is_on_cpu(block))
    scope = Scope(compilation, block)
    x = builder.inputs if kind.arity else builder.inputs[0]
    snapshot = scope.setting(FLAG)
    size = None
    try:
        with builder.attempt():
            result, size = inliner.inline(scope, kind.method, x)
    except Refusal as refusal:
        compilation.kinds.clear()
        compilation.refusals = {"": str(refusal)}
        result = scope.add(Opaque(kind.method, (SELF, x), str(refusal)))

    program = builder.finish(result)
    if kind.with_gradients and kind.device and cuda_graphs.GraphPool.serves(kind.device):
        program = insert_barriers(program)
    options = Options(
        with_gradients=kind.with_gradients,
        channels_last=kind.channels_last,
        weights_last=_has_channels_last_weights(block),
        constants=_constants(block, program, compilation, snapshot)
        if isinstance(snapshot, Snapshot)
        else None,
    )
    like = next(iter(compilation.tensors.values()), torch.empty(0))
    with torch.inference_mode(False), torch.no_grad(), without_autocast(like):
        program = optimize(program, options)
    if options.constants:  # whose originals no call reads
        live = list(dict.fromkeys(program.weights.values()))
        guard.keep_slots(live)
        program.weights = {value: live.index(place) for value, place in program.weights.items()}
    executable = Executable(program, guard.slot_count, compilation.modules)
    return Compiled(
        guard=guard,
        executable=executable,
        spans=Spans(executable, kind.with_gradients, inspect),
        size=size,
        has_kernels=any(is_fused(node.op) for node in program.nodes),
        kinds=compilation.kinds,
        refusals=compilation.refusals,
    )


def _constants(
    block: nn.Module, program: Program, compilation: Compilation, snapshot: Snapshot
) -> Constants:
    def dtype_of(path: str) -> torch.dtype:
        dtypes = (p.dtype for p in block.get_submodule(path).parameters() if p.is_floating_point())
        return next(dtypes, torch.float32)

    return Constants(
        tensors={value: snapshot.original(x) for value, x in compilation.tensors.items()},
        dtypes={path: dtype_of(path) for path in {node.block for node in program.nodes}},
    )


def _has_channels_last_weights(block: nn.Module) -> bool:
    """Looks at the first conv weight, since `to(memory_format=...)` converts them all."""
    weights = (p for p in block.parameters() if not nn.parameter.is_lazy(p) and p.ndim == 4)
    return next(map(is_channels_last, weights), False)


def _is_on_cpu(block: nn.Module) -> bool:
    convs = (part for part in block.modules() if isinstance(part, nn.Conv2d))
    return any(weight.is_cpu for conv in convs for weight in conv.parameters())
