"""The way from a module's call to its program: the checks on the call, the guard, and the run."""

import weakref
from collections import OrderedDict
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from agrikern.program import replay
from agrikern.program.plan import Context, plans_in_use
from agrikern.recognize.modules import CACHE, FLAG, Method
from agrikern.runtime import cuda_graphs, internals, native
from agrikern.runtime.backend import autocast_dtype, current_backend, is_plain, is_tracing
from agrikern.runtime.maps import is_channels_last
from agrikern.swap.compiled import CallKind, Compiled, compile_block
from agrikern.swap.sequential import switch_on_sequentials

DECLINED: Any = object()  # the module's own forward must run
# A module whose guard fails this often within so few calls of each other is left to its own
# forward. Its children then have programs of their own.
MAX_QUICK_MISSES = 8
QUICK = 20

own_hooks: set[int] = set()  # ids of global hooks that do not need to see every module
_requires_grad = attrgetter("requires_grad")


class Programs:
    """A module's programs, kept on the module so that they are freed with it."""

    def __init__(self, owner: nn.Module) -> None:
        self.owner = weakref.ref(owner)
        self.compiled: dict[tuple[Any, ...], Compiled] = {}
        self.calls = 0  # since the last miss
        self.quick_misses = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a checkpoint gets an empty container of a class that every module has."""
        return OrderedDict, ()

    @classmethod
    def of(cls, block: nn.Module) -> "Programs":
        programs = vars(block).get(CACHE)
        if type(programs) is not cls or programs.owner() is not block:
            programs = vars(block)[CACHE] = cls(block)
        return programs

    @property
    def is_unstable(self) -> bool:
        return self.quick_misses >= MAX_QUICK_MISSES

    def compile(
        self, block: nn.Module, key: tuple[Any, ...]
    ) -> tuple[Compiled, list[Tensor] | None]:
        if key in self.compiled:  # its guard failed, and so would the others'
            self.quick_misses = self.quick_misses + 1 if self.calls < QUICK else 0
            self.calls = 0
            self.compiled = {}
        compiled = self.compiled[key] = compile_block(block, CallKind(*key))
        if not compiled.is_recognised:
            switch_on_sequentials(block, flag=getattr(block, FLAG, True))
        return compiled, compiled.guard.tensors(block)


@internals.constant_while_compiling
def has_global_hooks() -> bool:
    """Whether some hook must see the call of every module."""
    return not internals.global_hook_ids() <= own_hooks


def enter(block: nn.Module, method: Method, x: Any) -> Any:
    """What `method(block, x)` gives, or DECLINED."""
    backend = current_backend()
    if backend == "reference" or is_tracing() or has_global_hooks():
        return DECLINED
    is_list = type(x) is list or type(x) is tuple
    inputs = x if is_list else (x,)
    channels_last = True
    for member in inputs:
        if not is_plain(member) or member.ndim != 4 or not member.is_floating_point():
            return DECLINED
        channels_last = channels_last and is_channels_last(member)
    if not inputs:
        return DECLINED

    programs: Any = block.__dict__.get(CACHE)
    original = programs.owner() if type(programs) is Programs else None
    is_replica = original is not block and original is not None and "_is_replica" in block.__dict__
    if original is not block and not is_replica:
        programs = Programs.of(block)
        original = block
    if programs.quick_misses >= MAX_QUICK_MISSES:
        return DECLINED
    first = inputs[0]
    key = (
        method,
        type(block),
        len(inputs) if is_list else None,
        block.training,
        torch.is_grad_enabled(),
        autocast_dtype(first),
        channels_last,
        first.dtype,
        first.device,
    )
    compiled = programs.compiled.get(key)
    tensors = compiled and compiled.guard.tensors(original)
    if tensors is None:
        compiled, tensors = programs.compile(original, key)
    programs.calls += 1
    if tensors is None or (compiled.size and first.shape[2:] != compiled.size):
        return DECLINED

    has_graphs = cuda_graphs.GraphPool.serves(first.device)
    replays = has_graphs and not is_replica and replay.may_replay(first.device)
    if not (compiled.has_kernels or replays):
        return DECLINED
    executable = compiled.executable
    if is_replica:
        values = executable.replica_values(block, inputs)
        tensors = [
            x for x in values[executable.first_tensor : executable.first_input] if x is not None
        ]
    else:
        values = executable.values(block, tensors, inputs)
    settings = (backend, native.forced_level(), bytes(map(_requires_grad, tensors)))
    if has_graphs:
        is_host_bound = backend == "auto" and first.is_cuda and plans_in_use.get() is None
        context = Context(settings + replay.gpu_settings(), is_host_bound)
    else:
        joins_calls = not torch.is_grad_enabled() and first.is_cpu and backend != "gpu"
        context = Context((*settings, torch.get_num_threads()), False, joins_calls)

    if not replays:
        for stage in executable.stages:
            stage.run(values, context)
        return executable.result(values)
    try:
        compiled.spans.run(values, context)
        return executable.result(values)
    except torch.OutOfMemoryError:
        if not compiled.spans.drop("its graphs did not fit in memory beside its other calls"):
            raise
    del values
    return enter(block, method, x)
