"""What was accelerated, what was left alone, what is replayed, and why."""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from agrikern.ops.dispatch import record_choices
from agrikern.program import replay
from agrikern.program.ir import Refusal
from agrikern.program.printing import as_text
from agrikern.recognize.modules import CACHE, FLAG, is_torch_class, joined
from agrikern.recognize.proofs import likely_arities
from agrikern.recognize.stock import GIVEN_A_LIST
from agrikern.runtime.backend import current_backend, use_backend
from agrikern.runtime.copies import deep_copy
from agrikern.swap.attach import check_model, entry_method, network_of
from agrikern.swap.compiled import CallKind, Compiled, compile_block
from agrikern.swap.explanation import CALLED_BY_OTHER_CODE, Explanation
from agrikern.swap.flops import own_flops, own_weights
from agrikern.swap.freeze import Frozen
from agrikern.swap.hosts import yolov7
from agrikern.swap.hosts.ultralytics import is_facade
from agrikern.swap.region import Programs

# Of the work in such a block, only that of its convs is fused.
GENERAL_KINDS = ("inlined", "chain", "layer_loop", "residual", "branch_sum", "csp", "graph")
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Identity)


def explain(model: nn.Module, example: Any = None) -> Explanation:
    """Reports on each block. Given an example input, also runs a copy and lists its kernels."""
    check_model(model)
    frozen = model if isinstance(model, Frozen) else None
    model = frozen.model if frozen else model
    prefix = "model" if is_facade(model) else ""
    network = network_of(model)
    report = Explanation(
        notes=[] if frozen else yolov7.notes(model),
        measure="weights" if example is None else "FLOPs",
    )
    if example is not None:
        runnable = frozen or deep_copy(network)
        network = network if frozen else runnable
        report.kernels.update(_kernels(runnable, network, example, prefix))
    _describe(network, prefix, report, is_entered=frozen is not None)
    for name, block in model.named_modules():
        if name in report.accelerated or name in report.skipped:
            report.classes[name] = type(block).__name__
    for outcomes in (report.accelerated, report.skipped):
        in_order = {name: outcomes[name] for name in report.classes if name in outcomes}
        outcomes.clear()
        outcomes.update(in_order)
    costs = own_weights(network) if example is None else _flops(network, example)
    for name, cost in costs.items():
        owner = _unfused_owner(joined(prefix, name), network.get_submodule(name), report)
        if owner is not None:
            report.unfused[owner] = report.unfused.get(owner, 0) + cost / costs.total()
    return report


def _flops(network: nn.Module, example: Any) -> Counter[str]:
    with _own_random_numbers(example):
        return own_flops(network, list(example) if isinstance(example, list) else example)


def _own_random_numbers(example: Any) -> AbstractContextManager[None]:
    maps = [x for x in tree_leaves(example) if isinstance(x, Tensor)]
    return torch.random.fork_rng(devices=[x.device for x in maps if x.is_cuda][:1])


def _unfused_owner(name: str, module: nn.Module, report: Explanation) -> str | None:
    """The block to blame for a module's own work, or None if a kernel of ours does it."""
    parts = name.split(".")
    paths = [".".join(parts[:length]) for length in range(len(parts), -1, -1)]
    known = [path for path in paths if path in report.classes]
    for path in known:
        if path in report.accelerated:
            is_fused = (
                isinstance(module, nn.Conv2d) or report.accelerated[path] not in GENERAL_KINDS
            )
            return None if is_fused and path == known[0] else known[0]
        if report.skipped[path] != CALLED_BY_OTHER_CODE:
            return path
    return known[0] if known else name


def _describe(block: nn.Module, name: str, report: Explanation, is_entered: bool = False) -> None:
    """A block that its parent does not inline. `is_entered` is for a frozen model's root."""
    inner = {path: child for path, child in block._modules.items() if child is not None}
    try:
        compiled = _program_of(block, is_entered)
    except Refusal as refusal:
        if type(block) not in CONTAINERS:
            report.skipped.setdefault(name, str(refusal))
    else:
        report.accelerated.update(
            {joined(name, path): kind for path, kind in compiled.kinds.items()}
        )
        reasons = {
            path: why for path, why in compiled.refusals.items() if path not in compiled.kinds
        }
        if "" in compiled.kinds:
            report.skipped.pop(name, None)
        for path, reason in reasons.items():
            if type(block.get_submodule(path)) not in CONTAINERS:
                report.skipped[joined(name, path)] = reason
        if compiled.has_kernels:
            report.programs[name] = as_text(compiled.executable.program)
            report.replay[name] = _replay_status(compiled)
        if compiled.is_recognised:
            inner = {path: block.get_submodule(path) for path in compiled.opaque}
    for path, child in inner.items():
        _describe(child, joined(name, path), report)


def _program_of(block: nn.Module, is_entered: bool) -> Compiled:
    """The one that ran last, if it still holds. Otherwise one for the block's present mode."""
    programs = vars(block).get(CACHE)
    if isinstance(programs, Programs) and programs.owner() is block:
        if programs.is_unstable:
            raise Refusal("what its forward reads keeps changing")
        for kind, compiled in reversed(programs.compiled.items()):
            is_present = CallKind(*kind).training == block.training
            if is_present and compiled.guard.tensors(block) is not None:
                return compiled
    if is_torch_class(type(block)):
        if not is_entered:
            raise Refusal(CALLED_BY_OTHER_CODE)
        method = type(block).forward
    else:
        method = entry_method(block)
    first = None
    for arity in likely_arities(block):
        kind = CallKind(method, type(block), arity, block.training, with_gradients=block.training)
        compiled = compile_block(block, kind)
        first = first or compiled
        if compiled.is_recognised and GIVEN_A_LIST not in compiled.refusals.values():
            if not getattr(block, FLAG, False):
                raise Refusal("accelerate() has not switched it on")
            return compiled
    assert first
    return first


def _replay_status(compiled: Compiled) -> str:
    if not replay.is_enabled():
        return "not replayed, since replay is turned off"
    return compiled.spans.describe()


def _kernels(
    model: nn.Module, network: nn.Module, example: Any, prefix: str
) -> dict[str, list[str]]:
    """On a GPU, those of a replayed call."""
    maps = [x for x in tree_leaves(example) if isinstance(x, Tensor)]
    on_gpu = any(x.is_cuda for x in maps)
    is_forced = on_gpu and current_backend() == "auto"
    names = {block: name for name, block in network.named_modules(prefix=prefix)}
    with (
        _own_random_numbers(example),
        use_backend("gpu") if is_forced else nullcontext(),
    ):
        for _ in range(replay.RECORDED_AT if on_gpu else 1):
            with record_choices() as choices:
                model(list(example) if isinstance(example, list) else example)
    kernels: dict[str, list[str]] = {}
    for choice in choices:
        block = choice.block and choice.block()
        kernels.setdefault(names.get(block, prefix), []).append(str(choice))
    return kernels
