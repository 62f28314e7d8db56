"""What was accelerated, what was left alone, what is replayed, and why."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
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
from agrikern.swap.freeze import Frozen
from agrikern.swap.hosts import yolov7
from agrikern.swap.hosts.ultralytics import is_facade
from agrikern.swap.region import Programs

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Identity)


@dataclass(frozen=True)
class Explanation:
    """Keys are the names of `named_modules()`. Printing gives a table."""

    accelerated: dict[str, str] = field(default_factory=dict)  # the kind
    skipped: dict[str, str] = field(default_factory=dict)  # the reason
    kernels: dict[str, list[str]] = field(default_factory=dict)  # what ran for the example
    programs: dict[str, str] = field(default_factory=dict)  # of each outermost accelerated block
    replay: dict[str, str] = field(default_factory=dict)  # of the same blocks, on a GPU
    classes: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # on what a host's own scripts get wrong

    def __str__(self) -> str:
        rows = [("module", "class", "runs as")]
        for name, cls in self.classes.items():
            note = self.accelerated.get(name) or f"left alone: {self.skipped[name]}"
            counts = Counter(self.kernels.get(name, ()))
            ran = [kernel if n == 1 else f"{kernel} ×{n}" for kernel, n in counts.items()]
            rows.append((name or "(root)", cls, note + (f"  [{'; '.join(ran)}]" if ran else "")))
        widths = [max(len(row[i]) for row in rows) for i in range(2)]
        lines = [f"{name:{widths[0]}}  {cls:{widths[1]}}  {note}" for name, cls, note in rows]
        lines += [f"On a GPU, {name or '(root)'}: {text}" for name, text in self.replay.items()]
        return "\n".join([*lines, self.summary()])

    def summary(self) -> str:
        counts = Counter(self.accelerated.values()).most_common()
        kinds = ", ".join(f"{n} {kind}" for kind, n in counts) or "none"
        totals = f"{len(self.accelerated)} accelerated ({kinds}), {len(self.skipped)} left alone"
        return "\n".join([totals, *(f"Note: {note}" for note in self.notes)])


def explain(model: nn.Module, example: Any = None) -> Explanation:
    """Reports on each block. Given an example input, also runs a copy and lists its kernels."""
    check_model(model)
    frozen = model if isinstance(model, Frozen) else None
    model = frozen.model if frozen else model
    prefix = "model" if is_facade(model) else ""
    network = network_of(model)
    report = Explanation(notes=[] if frozen else yolov7.notes(model))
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
    return report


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
            raise Refusal("no accelerated block fuses it")
        method = type(block).forward
    else:
        method = entry_method(block)
    first = None
    for arity in likely_arities(block):
        kind = CallKind(method, type(block), arity, block.training, block.training, None, False)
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
        torch.random.fork_rng(devices=[x.device for x in maps if x.is_cuda][:1]),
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
