"""Benchmarks one module: parity first, then times, the floor and peak memory."""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from agrikern.ops.dispatch import GPU_DTYPES, record_choices
from agrikern.parity import rule
from agrikern.parity.case import Case
from agrikern.parity.runs import Setting, float_tensors
from agrikern.parity.verdict import Verdict
from agrikern.program.replay import use_replay
from agrikern.runtime.backend import strict
from agrikern.runtime.copies import deep_copy
from agrikern.swap import Frozen, accelerate, freeze
from agrikern.swap.attach import network_of
from agrikern.testing.catalog import is_model
from agrikern.testing.models import check_model, forcing_kernels
from agrikern.timing import ceilings, clock
from agrikern.timing.clock import Run
from agrikern.timing.contenders import Workload
from agrikern.timing.floor import least_cost
from agrikern.timing.measurement import OURS, Measurement


@dataclass(frozen=True)
class Options:
    batch_size: int | None = None
    compiled: bool = False
    seconds: float = 1.0  # the least time spent on a row
    rivals: Callable[[Workload], Mapping[str, Run]] = lambda _: {}
    from_idle: bool = False  # for rivals with thread pools of their own


def benchmark(
    model: nn.Module,
    example: Any,
    *,
    mode: Literal["inference", "training"] = "inference",
    dtype: torch.dtype = torch.float32,
    seconds: float = 1.0,
    compiled: bool = False,
) -> Measurement:
    """Times an accelerated copy of a module beside plain PyTorch, on the module's device.

    `compiled` adds `torch.compile` to the rivals. Parity comes first: it raises AssertionError if
    the results differ, or if nothing in the module is accelerated.
    """
    model = network_of(model)
    if isinstance(model, Frozen):
        raise TypeError(
            "model must be the original, not a frozen one; its frozen form is timed too"
        )
    if not (tensors := float_tensors(example)):
        raise TypeError(f"example must be the model's input tensor, got {type(example).__name__}")
    if mode not in ("inference", "training"):
        raise ValueError(f"mode must be inference or training, got {mode!r}")
    if dtype not in GPU_DTYPES:
        raise TypeError(f"dtype must be one of {', '.join(map(str, GPU_DTYPES))}, got {dtype!r}")
    if not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be finite and at least 0, got {seconds!r}")
    device = next(model.parameters(), tensors[0]).device

    def in_float32(x: Tensor) -> Tensor:
        return x.detach().to(device, torch.float32 if x.is_floating_point() else x.dtype)

    gpus = [device] if device.type == "cuda" else []
    with torch.inference_mode(False), torch.random.fork_rng(devices=gpus):
        work = Workload(
            module=accelerate(deep_copy(model).float().requires_grad_()),
            inputs=[tree_map_only(Tensor, in_float32, example)],
            setting=Setting(device, dtype, mode),
            is_model=bool(list(model.parameters())),  # or only the input could take a gradient
            takes_any_size=False,
        )
        options = Options(compiled=compiled, seconds=seconds)
        result = _measure(type(model).__name__, work, options)
    if not result.passed:
        raise AssertionError(f"in {mode}, {result.parity}")
    return result


def check_parity(work: Workload) -> Verdict:
    if work.is_model:
        return check_model(work.module, work.checked_inputs, work.setting)
    with forcing_kernels(work.setting):
        return rule.check(work.module, work.inputs, work.setting, freeze=freeze)


def measure(case: Case, setting: Setting, options: Options) -> Measurement:
    try:
        module, inputs = case.build(options.batch_size)
        return _measure(case.name, Workload(module, inputs, setting, is_model(case)), options)
    except Exception as error:  # one broken kernel must not hide the times of the others
        shapes = case.input_shapes(options.batch_size)
        return _untimed(case.name, setting, shapes, parity=f"{type(error).__name__}: {error}")


def _untimed(name: str, setting: Setting, shapes: list[list[int]], parity: str) -> Measurement:
    return Measurement(
        name, setting.mode, batch_size=shapes[0][0], shapes=shapes, parity=parity, passed=False
    )


def _measure(name: str, work: Workload, options: Options) -> Measurement:
    device = work.setting.device
    shapes = [list(x.shape) for x in float_tensors(work.inputs)]
    with strict(), record_choices() as choices:
        verdict = check_parity(work)
    if verdict.passed and not choices:
        return _untimed(name, work.setting, shapes, parity="no kernel ran")
    result = _untimed(name, work.setting, shapes, parity=str(verdict.cause))
    if not verdict.passed:
        return result

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        runs = work.contenders(options.compiled) | dict(options.rivals(work))
        times = clock.samples(runs, device, options.seconds, options.from_idle)
        result = replace(
            result,
            passed=True,
            milliseconds={name: 1e3 * statistics.median(times[name]) for name in runs},
            spread={name: clock.spread(times[name]) for name in runs},
            rounds=len(times["eager"]),
        )
        # A replay allocates nothing, since its graph holds the memory.
        ours = result.fastest(set(OURS) - {"accelerated_graph"})
        with use_replay(False):
            peaks = {
                "eager": clock.peak_bytes(runs["eager"], device) / 1e6,
                "ours": clock.peak_bytes(runs[ours], device) / 1e6,
            }
        return _with_floor(replace(result, peak_megabytes=peaks), work)


def _with_floor(result: Measurement, work: Workload) -> Measurement:
    cost = least_cost(work)
    device = work.setting.device
    computing = cost.flops / ceilings.peak_flops(device, work.setting.dtype)
    moving = cost.moved_bytes / ceilings.bandwidth(device, cost.working_set)
    seconds = result.best(OURS) / 1e3
    return replace(
        result,
        floor_milliseconds=1e3 * max(computing, moving),
        bound="compute" if computing > moving else "memory",
        teraflops_per_second=cost.flops / seconds / 1e12,
        gigabytes_per_second=cost.moved_bytes / seconds / 1e9,
    )
