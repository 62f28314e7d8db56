"""What was accelerated, what was left alone, and why."""

import copy
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from agrikern.layers.fusion import Feature, Refusal, Step
from agrikern.layers.fusion.flow import is_observed
from agrikern.layers.fusion.leaves import Child
from agrikern.layers.fusion.wrapper import FLAG, binder_of, step_filter
from agrikern.ops.dispatch import record_choices
from agrikern.runtime.backend import setting
from agrikern.swap import habits
from agrikern.swap.attach import (
    check_model,
    describe,
    entry_method,
    is_facade,
    is_torch_class,
    network_of,
)
from agrikern.swap.freeze import Frozen

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Identity)


@dataclass(frozen=True)
class Explanation:
    """Keys are the names of `named_modules()`. Printing gives a table."""

    accelerated: dict[str, str] = field(default_factory=dict)  # the kind
    skipped: dict[str, str] = field(default_factory=dict)  # the reason
    kernels: dict[str, list[str]] = field(default_factory=dict)  # what ran for the example
    classes: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # on habits of the host that cost the user

    def __str__(self) -> str:
        rows = [("module", "class", "runs as")]
        for name, cls in self.classes.items():
            note = self.accelerated.get(name) or f"left alone: {self.skipped[name]}"
            ran = [
                k if n == 1 else f"{k} ×{n}" for k, n in Counter(self.kernels.get(name, ())).items()
            ]
            rows.append((name or "(root)", cls, note + (f"  [{'; '.join(ran)}]" if ran else "")))
        widths = [max(len(row[i]) for row in rows) for i in range(2)]
        lines = [f"{name:{widths[0]}}  {cls:{widths[1]}}  {note}" for name, cls, note in rows]
        return "\n".join([*lines, self.summary()])

    def summary(self) -> str:
        kinds = ", ".join(
            f"{n} {kind}" for kind, n in Counter(self.accelerated.values()).most_common()
        )
        counts = f"{len(self.accelerated)} accelerated ({kinds or 'none'}), "
        counts += f"{len(self.skipped)} left alone"
        return "\n".join([counts, *(f"Note: {note}" for note in self.notes)])


def explain(model: nn.Module, example: Any = None) -> Explanation:
    """Reports on each block. Given an example input, also runs a copy and lists its kernels."""
    check_model(model)
    frozen = model if isinstance(model, Frozen) else None
    model = frozen.model if frozen else model
    report = Explanation(notes=[] if frozen else habits.notes(model))
    covered: set[nn.Module] = set()  # modules that an accelerated block runs inside its own step
    for name, block in model.named_modules():
        is_stock = is_torch_class(type(block))
        if type(block) in CONTAINERS or is_facade(block) or block in covered:
            continue
        report.classes[name] = type(block).__name__
        try:
            if is_stock:
                raise Refusal(
                    "it has hooks" if is_observed(block) else "no accelerated block fuses it"
                )
            step = describe(block)
            if not (getattr(block, FLAG, False) and binder_of(entry_method(block))):
                raise Refusal("accelerate() has not switched it on")
        except Refusal as refusal:
            report.skipped[name] = str(refusal)
            continue
        report.accelerated[name] = step.kind or "chain"
        called = {part.module for part in step.walk() if isinstance(part, Child)}
        covered |= _members(block, called)
    if example is not None:
        report.kernels.update(
            _kernels(
                frozen or copy.deepcopy(network_of(model)), example, "model" * is_facade(model)
            )
        )
    return report


def _members(block: nn.Module, called: set[nn.Module]) -> set[nn.Module]:
    children = [child for child in block.children() if child not in called]
    return {member for child in children for member in (child, *_members(child, called))}


@dataclass
class _Recorded(Step):
    """Lists the kernels that a block runs itself. Those of its children go to their own lists."""

    step: Step
    ran: list[str]

    def _record(self, method: Any, *features: Any) -> Any:
        with record_choices() as choices:
            result = method(*features)
        self.ran.extend(map(str, choices))
        return result

    def __call__(self, x: Feature) -> Feature:
        return self._record(self.step, x)

    def plus(self, x: Feature, residual: Feature) -> Feature:
        return self._record(self.step.plus, x, residual)

    def beside(self, x: Feature, residual: Feature | None) -> Feature | None:
        return self._record(self.step.beside, x, residual)

    def then(self, x: Feature, following: Step) -> Feature:
        return self._record(self.step.then, x, following)

    @property
    def is_gate(self) -> bool:
        return self.step.is_gate

    def gate(self) -> Tensor | None:
        return self.step.gate()

    @property
    def pays_alone(self) -> bool:  # type: ignore[override]
        return self.step.pays_alone

    def accepts(self, x: Feature) -> bool:
        return self.step.accepts(x)


def _kernels(model: nn.Module, example: Any, prefix: str) -> dict[str, list[str]]:
    blocks = (model.model if isinstance(model, Frozen) else model).named_modules(prefix=prefix)
    names = {block: name for name, block in blocks}
    kernels: dict[str, list[str]] = {}

    def record(block: nn.Module, step: Step) -> Step:
        return _Recorded(step, kernels.setdefault(names.get(block, ""), []))

    with torch.random.fork_rng(devices=[]), setting(step_filter, record):
        model(list(example) if isinstance(example, list) else example)
    return {name: ran for name, ran in kernels.items() if ran}
