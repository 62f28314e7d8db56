"""Runs declared cases on each backend that this machine has."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch

from agrikern.ops.dispatch import GPU_DTYPES, record_choices
from agrikern.parity import rule
from agrikern.parity.case import Case
from agrikern.parity.rule import Mode, Setting
from agrikern.runtime import backend, native
from agrikern.testing.catalog import is_model
from agrikern.testing.models import check_blocks


@dataclass(frozen=True)
class Target:
    """One set of kernels: a CPU level, or a GPU."""

    name: str
    side: str
    device: torch.device
    dtypes: Sequence[torch.dtype]

    @contextmanager
    def active(self) -> Iterator[None]:
        level = self.name if self.side == "cpu" else None
        with backend.strict(), backend.use_backend(self.side), native.use_level(level):
            yield


def targets() -> list[Target]:
    """Raises KernelError if the CPU kernels are missing."""
    found = [Target(level, "cpu", torch.device("cpu"), native.DTYPES) for level in native.levels()]
    if torch.cuda.is_available():
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        dtypes = [dtype for dtype in GPU_DTYPES if has_bfloat16 or dtype is not torch.bfloat16]
        found.append(
            Target("gpu", "gpu", torch.device("cuda", torch.cuda.current_device()), dtypes)
        )
    return found


@dataclass(frozen=True)
class Check:
    case: Case
    target: Target
    dtype: torch.dtype
    mode: Mode

    @property
    def variant(self) -> str:
        return f"{self.target.name}-{str(self.dtype).removeprefix('torch.')}-{self.mode}"


@dataclass(frozen=True)
class Outcome:
    case: str
    variant: str
    # "skipped" is a case that a stated rule leaves wholly to PyTorch.
    status: Literal["passed", "failed", "skipped"]
    detail: str
    share: float | None  # the worst error, as a share of what is allowed
    seconds: float


def plan(cases: Sequence[Case], on: Sequence[Target]) -> list[Check]:
    checks = []
    for case in cases:
        modes: list[Mode] = ["inference"]
        if case.trainable:
            modes += ["training"] if is_model(case) else ["eval", "training"]
        for target in on:
            # A model adds no kernel to its layers', and PyTorch's bf16 convs crawl on most CPUs.
            dtypes = target.dtypes[:1] if is_model(case) and target.side == "cpu" else target.dtypes
            checks += [Check(case, target, dtype, mode) for dtype in dtypes for mode in modes]
    return checks


def run(check: Check) -> Outcome:
    start = time.perf_counter()

    def outcome(
        status: Literal["passed", "failed", "skipped"], detail: str, share: float | None = None
    ) -> Outcome:
        return Outcome(
            check.case.name, check.variant, status, detail, share, time.perf_counter() - start
        )

    judge = check_blocks if is_model(check.case) else rule.check
    try:
        with check.target.active(), record_choices() as choices:
            verdict = judge(
                *check.case.build(), Setting(check.target.device, check.dtype, check.mode)
            )
    except Exception as error:  # one broken kernel must not hide the state of the others
        return outcome("failed", f"{type(error).__name__}: {error}")
    if not verdict.passed:
        first = next(finding for finding in verdict.findings if finding.share > 1)
        return outcome("failed", str(first), min(first.share, 1e30))
    if any(choice.side == check.target.side for choice in choices):
        return outcome("passed", str(verdict.worst), verdict.worst.share)
    return outcome("skipped", choices[0].reason) if choices else outcome("failed", "no kernel ran")
