"""The parity rule.

For outputs, gradients and running statistics, the norm-wise error against the fp64 reference is at
most twice PyTorch's own at that dtype, or 1e-5 if that is larger. It must hold on every call.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from agrikern.parity.reference import Reference, errors, scales
from agrikern.parity.runs import (
    Results,
    Setting,
    float_tensors,
    outputs_of,
    restoring_buffers,
    run,
    varied,
)
from agrikern.parity.verdict import Finding, Verdict
from agrikern.runtime.backend import use_backend
from agrikern.runtime.parity import full_precision

__all__ = ["Setting", "Verdict", "check", "errors", "float_tensors", "full_precision", "run"]

FLOOR = 1e-5
FACTOR = 2.0
FEW = 64  # elements
DRAWS = 16
LAYOUTS = {"NCHW": False, "channels-last": True}

Freeze = Callable[[nn.Module], nn.Module]


class Comparison(NamedTuple):
    """The errors of one tensor in one call."""

    name: str
    call: str
    elements: int
    scale: float  # what the errors are relative to
    ours: float
    pytorch: Sequence[float]  # in each layout

    @property
    def finding(self) -> Finding:
        # Where PyTorch itself overflows, it sets no standard.
        standard = max(filter(math.isfinite, self.pytorch), default=0.0)
        return Finding(self.name, self.ours, max(FACTOR * standard, FLOOR), self.call)


def check(
    module: nn.Module,
    inputs: Sequence[Any],
    setting: Setting,
    *,
    calls: int | None = None,
    freeze: Freeze | None = None,
) -> Verdict:
    """Applies the rule to a module under the current backend, in NCHW and channels-last.

    One copy for each layout is called `calls` times, by default enough for every path. At
    inference, so is a copy made by `freeze`, if that is given.
    """
    return Checker(module, inputs, setting).check(calls=calls, freeze=freeze)


class Checker:
    """`check`, keeping PyTorch's runs, so that several sets of kernels can share them."""

    def __init__(self, module: nn.Module, inputs: Sequence[Any], setting: Setting) -> None:
        self.module = setting.module(module)  # rounded, so that all runs start from the same values
        self.inputs = inputs
        self.setting = setting
        self._standards: dict[tuple[int, int], _Standard] = {}

    def check(self, *, calls: int | None = None, freeze: Freeze | None = None) -> Verdict:
        """For a tensor of a few elements, such as a scalar γ, one draw says little: PyTorch's
        error, or the tensor itself, is near zero now and then by luck. If only such tensors do not
        pass, the rule is applied again, to DRAWS inputs as one.
        """
        calls = calls or self.setting.calls
        with full_precision():
            comparisons = self._compare_calls(calls, freeze, draw=0)
            doubtful = [each for each in comparisons if each.finding.status != "passed"]
            if doubtful and all(each.elements <= FEW for each in doubtful):
                others = [self._compare_calls(calls, freeze, draw) for draw in range(1, DRAWS)]
                comparisons = list(map(_as_one, zip(comparisons, *others, strict=True)))
        return Verdict([each.finding for each in comparisons])

    def _compare_calls(self, calls: int, freeze: Freeze | None, draw: int) -> list[Comparison]:
        forms: dict[str, Freeze] = {"live": lambda twin: twin}
        if freeze and self.setting.mode == "inference":
            forms["frozen"] = freeze
        standards = [self._standard(draw, turn) for turn in range(min(calls, 2))]
        comparisons = []
        for form, prepare in forms.items():
            for layout, channels_last in LAYOUTS.items():
                twin = prepare(self.setting.module(self.module))
                for index in range(calls):
                    standard = standards[index % 2]
                    with restoring_buffers(twin):
                        results = standard.run(twin, channels_last)
                    call = f"call {index + 1}, {form}, {layout}"
                    comparisons += standard.compare(results, call, outputs_only=form == "frozen")
        return comparisons

    def _standard(self, draw: int, turn: int) -> "_Standard":
        """Calls take turns between two inputs, and each later draw adds noise to both."""
        if (draw, turn) in self._standards:
            return self._standards[draw, turn]
        generator = torch.Generator().manual_seed(2 * draw + turn)

        def jittered(x: Tensor) -> Tensor:
            noise = torch.randn(x.shape, generator=generator, device="cpu")
            return x * (1 + 0.1 * noise).to(x) if x.is_floating_point() else x

        inputs = varied(self.inputs) if turn else self.inputs
        if draw:
            inputs = tree_map_only(Tensor, jittered, inputs)
        standard = _Standard(self.module, inputs, self.setting, generator)
        if standard.reference.is_small:
            self._standards[draw, turn] = standard
        return standard


def _as_one(draws: Sequence[Comparison]) -> Comparison:
    """The errors of the draws' tensors laid end to end."""
    scale = math.hypot(*(draw.scale for draw in draws))

    def pooled(each: Sequence[float]) -> float:
        distances = (error * draw.scale for error, draw in zip(each, draws, strict=True))
        return math.hypot(*distances) / scale

    return draws[0]._replace(
        scale=scale,
        ours=pooled([draw.ours for draw in draws]),
        pytorch=[pooled(each) for each in zip(*(draw.pytorch for draw in draws), strict=True)],
    )


class _Standard:
    """What a call on one input is held to: the reference, and PyTorch's own errors."""

    def __init__(
        self, module: nn.Module, inputs: Sequence[Any], setting: Setting, generator: torch.Generator
    ) -> None:
        self.setting = setting
        rounded = setting.inputs(inputs, channels_last=False)
        self.reference = Reference(module, rounded, setting, generator)
        self.scales = scales(self.reference.results)
        with use_backend("reference"):
            self.pytorch = [
                errors(self.run(setting.module(module), channels_last), self.reference.results)
                for channels_last in LAYOUTS.values()
            ]

    def run(self, module: nn.Module, channels_last: bool) -> Results:
        inputs = self.setting.inputs(self.reference.inputs, channels_last)
        return run(module, inputs, self.setting, self.reference.upstream)

    def compare(self, results: Results, call: str, outputs_only: bool) -> list[Comparison]:
        """After a failure, a flipped reference may take the place of the plain one."""

        def against(reference: Results) -> list[Comparison]:
            wanted = outputs_of(reference) if outputs_only else reference
            return [
                Comparison(
                    name=name,
                    call=call,
                    elements=reference[name].numel(),
                    scale=self.scales[name],
                    ours=error,
                    pytorch=[own[name] for own in self.pytorch],
                )
                for name, error in errors(results, wanted).items()
            ]

        comparisons = against(self.reference.results)
        if any(each.finding.status == "failed" for each in comparisons):
            return against(self.reference.flipped_towards(results))
        return comparisons
