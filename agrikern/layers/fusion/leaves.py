"""Turns a run of modules into steps, fusing the torch.nn modules that a kernel covers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.modules.utils import _pair

from agrikern.layers.fusion.conv_step import ConvStep, NormStep
from agrikern.layers.fusion.flow import Feature, Pointing, Step, is_stock
from agrikern.layers.fusion.wrapper import step_of
from agrikern.ops import Activation, Norm, Source, max_pool_2x2, pyramid_pool
from agrikern.ops.activation import IDENTITY
from agrikern.ops.rebuild import rebuilding

ACTIVATIONS = {nn.SiLU: "silu", nn.ReLU: "relu", nn.LeakyReLU: "leaky_relu", nn.GELU: "gelu"}
# No kernel of ours runs these, but they give the same in any layout, so none is converted for them.
ANY_LAYOUT = (nn.SyncBatchNorm, nn.Mish, nn.Hardswish, nn.ReLU6, nn.GELU, nn.ELU, nn.Sigmoid)


@dataclass
class Child(Pointing):
    """Calls a module: through its own fused forward if it has one, and otherwise as plain code."""

    module: nn.Module

    def step_for(self, x: Feature) -> Step | None:
        step = step_of(self.module)
        return step if step is not None and step.accepts(x) else None

    def __call__(self, x: Feature) -> Feature:
        step = self.step_for(x)
        return step(x) if step else x.with_value(self.module(x.plain()))

    def plus(self, x: Feature, residual: Feature) -> Feature:
        step = self.step_for(x)
        return step.plus(x, residual) if step else Step.plus(self, x, residual)

    def beside(self, x: Feature, residual: Feature | None) -> Feature | None:
        step = self.step_for(x)
        return step.beside(x, residual) if step else None

    def then(self, x: Feature, following: Step) -> Feature:
        step = self.step_for(x)
        return step.then(x, following) if step else following(self(x))

    @cached_property
    def is_gate(self) -> bool:
        """Only a hint: `gate` looks again."""
        return (step := step_of(self.module)) is not None and step.is_gate

    def gate(self) -> Tensor | None:
        return step.gate() if (step := step_of(self.module)) else None

    def accepts(self, x: Feature) -> bool:
        return True


@dataclass(slots=True)
class AnyLayout(Pointing):
    module: nn.Module

    def __call__(self, x: Feature) -> Feature:
        return x.with_map(self.module(x.map))


class Upsample(Pointing):
    """Nearest, ×2. Nothing is written: the conv that follows reads the coarse map."""

    kind = "upsample"

    def __call__(self, x: Feature) -> Feature:
        sources = (Source(x.map),) if any(s.upsample for s in x.sources) else x.sources
        return x.with_sources([source._replace(upsample=True) for source in sources])


class MaxPool(Pointing):
    kind = "max_pool"

    def __call__(self, x: Feature) -> Feature:
        with rebuilding(x.map):
            return x.with_map(max_pool_2x2(x.map))


@dataclass(slots=True)
class SameSizePool(Pointing):
    size: int
    kind = "max_pool"

    def __call__(self, x: Feature) -> Feature:
        return x.with_map(pyramid_pool(x.map, [self.size]))


@dataclass(slots=True)
class Chain(Pointing):
    steps: Sequence[Step]

    @property
    def kind(self) -> str:  # type: ignore[override]
        kinds = [step.kind for step in self.steps if step.kind]
        return next((kind for kind in kinds if kind not in ("conv", "norm", "max_pool")), "chain")

    def __call__(self, x: Feature) -> Feature:
        return run_in_series(self.steps, x)

    def plus(self, x: Feature, residual: Feature) -> Feature:
        if not self.steps:
            return Step.plus(self, x, residual)
        return self.steps[-1].plus(run_in_series(self.steps[:-1], x), residual)

    def then(self, x: Feature, following: Step) -> Feature:
        return run_in_series([*self.steps, following], x)

    def scaled(self, scale: Tensor) -> Step | None:
        last = self.steps[-1].scaled(scale) if self.steps else None
        return last and Chain([*self.steps[:-1], last])

    def accepts(self, x: Feature) -> bool:
        return not self.steps or self.steps[0].accepts(x)

    def parts(self) -> Sequence[Step]:
        return self.steps

    def frozen(self, dtype: torch.dtype) -> Step:
        return chain(*(step.frozen(dtype) for step in self.steps))


def run_in_series(steps: Sequence[Step], x: Feature) -> Feature:
    """A NAM goes into the epilogue of the step before it, where both allow that."""
    index = 0
    while index < len(steps):
        if index + 1 < len(steps) and steps[index + 1].is_gate:
            x, index = steps[index].then(x, steps[index + 1]), index + 2
        else:
            x, index = steps[index](x), index + 1
    return x


def chain(*members: nn.Module | Step | None) -> Step:
    """Runs modules and steps in order. None is skipped, and a Sequential is opened."""
    steps: list[Step] = []
    for member in _flatten(members):
        step = member if isinstance(member, Step) else _leaf(member, steps[-1] if steps else None)
        last = steps[-1] if steps else None
        if (
            isinstance(step, NormStep)
            and isinstance(last, (ConvStep, NormStep))
            and last.activation == IDENTITY
            and not (step.norm and last.norm)
        ):
            steps[-1] = last.finished_by(step.norm or last.norm, step.activation)
        else:
            steps.append(step)
    return steps[0] if len(steps) == 1 else Chain(steps)


def _flatten(members: Iterable[nn.Module | Step | None]) -> Iterator[nn.Module | Step]:
    for member in members:
        if isinstance(member, Chain):
            yield from member.steps
        elif isinstance(member, Step):
            yield member
        elif is_stock(member, nn.Sequential):
            yield from _flatten(member._modules.values())  # type: ignore[union-attr]
        elif member is not None and not is_stock(member, nn.Identity):
            yield member


def _leaf(module: nn.Module, previous: Step | None) -> Step:
    kind = type(module)
    if not kind.__module__.startswith("torch.") or not is_stock(module, kind):
        return Child(module)
    # Fused, an in-place activation would no longer change a tensor that others may read.
    if module.__dict__.get("inplace") and (previous is None or isinstance(previous, Child)):
        return Child(module)
    if kind is nn.Conv2d:
        return ConvStep.of(module) or Child(module)
    if kind is nn.BatchNorm2d:
        return NormStep(Norm.of(module))  # type: ignore[arg-type]
    if kind in ACTIVATIONS and module.__dict__.get("approximate", "none") == "none":
        slope = module.__dict__.get("negative_slope", IDENTITY.slope)
        return NormStep(None, Activation(ACTIVATIONS[kind], slope))
    if isinstance(module, nn.Upsample) and kind is nn.Upsample:
        doubles = module.size is None and _pair(module.scale_factor) == (2, 2)
        return Upsample() if doubles and module.mode == "nearest" else Child(module)
    match _pool_window(module):
        case (2, 2, 0):
            return MaxPool()
        case (size, 1, padding) if size == 2 * padding + 1:
            return SameSizePool(size)
    return AnyLayout(module) if kind in ANY_LAYOUT and previous else Child(module)


def _pool_window(pool: nn.Module) -> tuple[int, int, int] | None:
    """(size, stride, padding) of a square MaxPool2d with no other option."""
    if not is_stock(pool, nn.MaxPool2d) or pool.return_indices or pool.ceil_mode:
        return None
    size, stride, padding, dilation = map(
        _pair, (pool.kernel_size, pool.stride, pool.padding, pool.dilation)
    )
    square = all(y == x for y, x in (size, stride, padding))
    return (size[0], stride[0], padding[0]) if square and dilation == (1, 1) else None
