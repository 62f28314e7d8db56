"""Benchmarks one case: parity first, then times, the floor and peak memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch.utils.flop_counter import FlopCounterMode

from agrikern.ops.dispatch import record_choices
from agrikern.parity import rule
from agrikern.parity.case import Case
from agrikern.parity.rule import Setting, Verdict
from agrikern.runtime.backend import strict, use_backend
from agrikern.swap import freeze
from agrikern.testing.catalog import is_model
from agrikern.testing.models import check_model, forcing_kernels
from agrikern.timing import clock
from agrikern.timing.clock import Run
from agrikern.timing.contenders import OURS, PYTORCH, Workload

PARITY_SIDE = 128  # a model is checked on this corner of its image, since fp64 convs are slow


@dataclass(frozen=True)
class Options:
    batch_size: int | None = None
    compiled: bool = False
    seconds: float = 1.0  # per case and mode, beyond the least number of rounds
    rivals: Callable[[Workload], Mapping[str, Run]] = lambda _: {}


@dataclass(frozen=True)
class Measurement:
    case: str
    mode: str
    batch_size: int
    parity: str  # the worst finding
    passed: bool
    milliseconds: dict[str, float] = field(default_factory=dict)
    floor_milliseconds: float | None = None
    peak_megabytes: dict[str, float] = field(default_factory=dict)

    def best(self, names: tuple[str, ...]) -> float:
        return min(time for name, time in self.milliseconds.items() if name in names)

    @property
    def speedup(self) -> float:
        """Our fastest way over PyTorch's."""
        return self.best(PYTORCH) / self.best(OURS)


def check_parity(work: Workload) -> Verdict:
    if not work.is_model:
        with forcing_kernels(work.setting):
            return rule.check(work.module, work.inputs, work.setting, freeze=freeze)
    corners = [image[:2, :, :PARITY_SIDE, :PARITY_SIDE] for image in work.inputs]
    return check_model(work.module, corners, work.setting)


def _floor(work: Workload) -> float:
    """Direct convolution's FLOPs, and each input, weight and output moved once per direction."""
    module, setting = work.baseline(channels_last=False), work.setting
    inputs = setting.inputs(work.inputs, channels_last=False)
    with (
        use_backend("reference"),
        setting.forward_pass(),
        FlopCounterMode(display=False) as counter,
    ):
        outputs = module(*inputs)
    moved = sum(x.nbytes for x in rule.float_tensors((inputs, outputs, list(module.parameters()))))
    passes = (1, 1) if setting.mode == "inference" else (3, 2)
    ceilings = clock.ceilings(setting.device, setting.dtype)
    return ceilings.floor(passes[0] * counter.get_total_flops(), passes[1] * moved)


def measure(case: Case, setting: Setting, options: Options) -> Measurement:
    try:
        return _measure(case, setting, options)
    except Exception as error:  # one broken kernel must not hide the times of the others
        fault = f"{type(error).__name__}: {error}"
        return Measurement(case.name, setting.mode, options.batch_size or 0, fault, passed=False)


def _measure(case: Case, setting: Setting, options: Options) -> Measurement:
    work = Workload(*case.build(options.batch_size), setting, is_model(case))
    label = case.name, setting.mode, len(rule.float_tensors(work.inputs)[0])
    with strict(), record_choices() as choices:
        verdict = check_parity(work)
    if not verdict.passed:
        return Measurement(*label, str(verdict.cause), passed=False)
    if not choices:
        return Measurement(*label, "no kernel ran", passed=False)

    runs = work.contenders(options.compiled) | dict(options.rivals(work))
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        seconds = clock.medians(runs, setting.device, options.seconds)
        ours = min((name for name in OURS if name in runs), key=seconds.__getitem__)
        compared = {"eager": runs["eager"], "ours": runs[ours]}
        peaks = {
            name: clock.peak_bytes(run, setting.device) / 1e6 for name, run in compared.items()
        }
        floor = 1e3 * _floor(work)
    milliseconds = {name: 1e3 * value for name, value in seconds.items()}
    return Measurement(*label, str(verdict.worst), True, milliseconds, floor, peaks)
