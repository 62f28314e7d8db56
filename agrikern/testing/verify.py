"""Runs declared cases on each backend that this machine has."""

import functools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from agrikern.ops.dispatch import GPU_DTYPES, record_choices
from agrikern.parity import rule
from agrikern.parity.case import Call, Case
from agrikern.parity.runs import Mode, Setting
from agrikern.parity.verdict import Status, Verdict
from agrikern.runtime import backend, native
from agrikern.swap import freeze
from agrikern.testing.catalog import is_model
from agrikern.testing.models import check_model

CPU_INFO = Path("/proc/cpuinfo")
# On maps of their size, batch statistics cancel some gradients of C3Ghost and SAC so nearly that
# bf16 cannot decide them. The cases of those layers are small enough that it can.
NO_BFLOAT16_TRAINING = ("model/yolov5s-obstacle", "model/yolov7-wheat")


@dataclass(frozen=True)
class Target:
    """One set of kernels: a CPU level, or a GPU."""

    name: str
    backend: str
    device: torch.device
    dtypes: Sequence[torch.dtype]
    first_call_only: bool = False  # and no frozen copy: for kernels that run in an emulator

    @contextmanager
    def active(self) -> Iterator[None]:
        level = self.name if self.backend == "cpu" else None
        with backend.strict(), backend.use_backend(self.backend), native.use_level(level):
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
    status: Status | Literal["skipped"]
    detail: str
    share: float | None  # the worst error, as a share of what is allowed
    seconds: float

    @property
    def ok(self) -> bool:
        return self.status in ("passed", "skipped")


def plan(cases: Sequence[Case], on: Sequence[Target]) -> list[Check]:
    checks: list[Check] = []
    for case in cases:
        modes: list[Mode] = ["inference"]
        if case.trainable:
            modes += ["training"] if is_model(case) else ["eval", "training"]
        for target in on:
            every = [Check(case, target, dtype, mode) for dtype in target.dtypes for mode in modes]
            checks += filter(_is_planned, every)
    return checks


def _is_planned(check: Check) -> bool:
    if not is_model(check.case) or check.dtype is not torch.bfloat16:
        return True
    if check.mode == "training" and check.case.name in NO_BFLOAT16_TRAINING:
        return False
    return check.target.backend == "gpu" or _has_native_bfloat16()  # or PyTorch's convs crawl


def _has_native_bfloat16() -> bool:
    return CPU_INFO.exists() and "avx512_bf16" in CPU_INFO.read_text()


@functools.lru_cache(maxsize=6)  # a case's dtypes and modes, which each CPU level repeats
def _checker(case: Case, setting: Setting) -> rule.Checker:
    return rule.Checker(*case.build(), setting)


def _verdict(check: Check) -> Verdict:
    setting = Setting(check.target.device, check.dtype, check.mode)
    if is_model(check.case):
        return check_model(*check.case.build(), setting)
    if check.target.first_call_only:
        return _checker(check.case, setting).check(calls=1)
    return _checker(check.case, setting).check(freeze=_frozen_apart)


def _frozen_apart(module: nn.Module) -> nn.Module:
    """Its choices go to a log of their own, lest they hide that the live module ran no kernel."""

    def call(self: Any, *inputs: Any) -> Any:
        with record_choices():
            return self.frozen(*inputs)

    with record_choices():
        return Call(call, frozen=freeze(module))


def run(check: Check) -> Outcome:
    start = time.perf_counter()

    def outcome(
        status: Status | Literal["skipped"], detail: str, share: float | None = None
    ) -> Outcome:
        return Outcome(
            check.case.name, check.variant, status, detail, share, time.perf_counter() - start
        )

    try:
        with check.target.active(), record_choices() as choices:
            verdict = _verdict(check)
    except Exception as error:  # one broken kernel must not hide the state of the others
        return outcome("failed", f"{type(error).__name__}: {error}")
    if not verdict.passed:
        return outcome(verdict.status, str(verdict.cause), min(verdict.cause.share, 1e30))
    if any(choice.backend == check.target.backend for choice in choices):
        return outcome("passed", str(verdict.worst), verdict.worst.share)
    return outcome("skipped", choices[0].reason) if choices else outcome("failed", "no kernel ran")
