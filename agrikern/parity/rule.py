"""The parity rule.

For outputs, gradients and running statistics, the norm-wise error against the fp64 reference is at
most twice PyTorch's own at that dtype, or 1e-5 if that is larger.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from agrikern.parity.kinks import Kinks
from agrikern.runtime.backend import use_backend

FLOOR = 1e-5
FACTOR = 2.0
FEW = 64  # elements
DRAWS = 16
SMALL_CASE = 100_000  # input elements

# "eval" is eval mode with gradients, as under frozen BN or Grad-CAM.
Mode = Literal["inference", "eval", "training"]
Results = dict[str, Tensor]


@dataclass(frozen=True)
class Setting:
    """A half dtype means autocast when training, and a cast model otherwise, as the hosts run."""

    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    dtype: torch.dtype = torch.float32
    mode: Mode = "training"

    @property
    def autocast(self) -> bool:
        return self.mode == "training" and self.dtype.itemsize == 2

    def module(self, module: nn.Module) -> nn.Module:
        """A copy of a module for this setting."""
        dtype = torch.float32 if self.autocast else self.dtype
        with use_backend("reference"):
            return copy.deepcopy(module).to(self.device, dtype).train(self.mode == "training")

    def inputs(self, inputs: Sequence[Any], channels_last: bool) -> tuple[Any, ...]:
        layout = torch.channels_last if channels_last else torch.contiguous_format

        def convert(x: Tensor) -> Tensor:
            if not x.is_floating_point():
                return x.to(self.device)
            x = x.detach().to(self.device, self.dtype, copy=True)
            x = x.contiguous(memory_format=layout) if x.ndim == 4 else x
            return x.requires_grad_(self.mode != "inference")

        return tree_map_only(Tensor, convert, tuple(inputs))

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        cast = torch.autocast(self.device.type, self.dtype) if self.autocast else nullcontext()
        with torch.set_grad_enabled(self.mode != "inference"), cast:
            yield


class Finding(NamedTuple):
    name: str
    error: float
    allowed: float

    @property
    def share(self) -> float:
        """Of the allowance: above 1 is a failure."""
        return math.inf if math.isnan(self.error) else self.error / self.allowed

    def __str__(self) -> str:
        return f"{self.name} is off by {self.error:.2e}, and {self.allowed:.2e} is allowed"


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]

    @property
    def worst(self) -> Finding:
        return max(self.findings, key=lambda finding: finding.share)

    @property
    def passed(self) -> bool:
        return self.worst.share <= 1


def float_tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.is_floating_point()]


def run(
    module: nn.Module, inputs: Sequence[Any], setting: Setting, upstream: Sequence[Tensor] | None
) -> Results:
    """Outputs, buffers and, given `upstream`, gradients, all as fp64 on the CPU."""
    leaves = {f"input {i}": x for i, x in enumerate(float_tensors(inputs))}
    with setting.forward_pass():
        outputs = float_tensors(module(*inputs))
    results = {f"output {i}": y for i, y in enumerate(outputs)}
    results |= {name: b for name, b in module.named_buffers() if b.numel()}
    if upstream is not None:
        leaves |= {name: p for name, p in module.named_parameters() if p.requires_grad}
        pairs = [(y, g.to(y)) for y, g in zip(outputs, upstream, strict=True) if y.requires_grad]
        ends, seeds = zip(*pairs, strict=True)
        grads = torch.autograd.grad(ends, list(leaves.values()), seeds, materialize_grads=True)
        results |= {f"gradient of {name}": g for name, g in zip(leaves, grads, strict=True)}
    return {name: x.detach().to("cpu", torch.float64, copy=True) for name, x in results.items()}


def errors(results: Results, reference: Results) -> dict[str, float]:
    """‖result − reference‖ / ‖reference‖ for each tensor of the reference."""
    norms = {name: float(x.norm()) for name, x in reference.items()}
    largest = max((n for name, n in norms.items() if name.startswith("gradient")), default=0.0)

    def error(name: str) -> float:
        if name not in results or results[name].shape != reference[name].shape:
            return math.inf
        # A gradient that is zero in exact arithmetic, such as a conv's bias under BN.
        vanishes = name.startswith("gradient") and norms[name] < 1e-10 * largest
        scale = largest if vanishes else norms[name]
        return float((results[name] - reference[name]).norm()) / (scale or 1.0)

    return {name: error(name) for name in reference}


def judge(candidates: Sequence[Results], reference: Results, pytorch: Sequence[Results]) -> Verdict:
    own = [errors(results, reference) for results in pytorch]
    findings = []
    for results in candidates:
        for name, error in errors(results, reference).items():
            # Where PyTorch itself overflows, it sets no standard.
            worst = max((e[name] for e in own if math.isfinite(e[name])), default=0.0)
            findings.append(Finding(name, error, max(FACTOR * worst, FLOOR)))
    return Verdict(findings)


@contextmanager
def full_precision() -> Iterator[None]:
    """Turns TF32 off: cuDNN uses it for some shapes only, so its error is no fair standard."""
    conv = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, conv.fp32_precision = conv.fp32_precision, "ieee"
    try:
        yield
    finally:
        conv.fp32_precision = before


def _sample(module: nn.Module, inputs: Sequence[Any], setting: Setting, seed: int) -> list[Results]:
    """The fp64 reference, our two layouts, and three runs of PyTorch."""
    generator = torch.Generator().manual_seed(seed)

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, device="cpu")

    if seed:
        inputs = tree_map_only(
            Tensor, lambda x: x * (1 + 0.1 * noise(x)).to(x) if x.is_floating_point() else x, inputs
        )
    # Round first, so that every run starts from the same values.
    module, inputs = setting.module(module), setting.inputs(inputs, channels_last=False)
    # A small case's reference owes nothing to the card. A large one's would take minutes off it.
    is_small = sum(x.numel() for x in float_tensors(inputs)) < SMALL_CASE
    exact = Setting(
        torch.device("cpu") if is_small else setting.device, torch.float64, setting.mode
    )
    margin = max(FLOOR, torch.finfo(setting.dtype).eps)

    def run_exact(upstream: list[Tensor] | None, mode: AbstractContextManager[Any]) -> Results:
        copies = exact.module(module), exact.inputs(inputs, channels_last=False)
        with use_backend("reference"), mode:
            return run(*copies, exact, upstream)

    upstream, flipped = None, None
    if setting.mode != "inference":
        kinks = Kinks("poison", margin)
        marked = [y for name, y in run_exact(None, kinks).items() if name.startswith("output ")]
        upstream = [noise(y).to(setting.dtype) for y in marked]
        if all(y.isnan().sum() <= y.numel() / 2 for y in marked):
            upstream = [g.masked_fill(y.isnan(), 0) for g, y in zip(upstream, marked, strict=True)]
        elif kinks.found:
            # Batch statistics tie every output to the kink, so nothing can be masked. The other
            # decision is then one more run that is right.
            flipped = run_exact(upstream, Kinks("flip", margin))

    def run_both_layouts() -> list[Results]:
        return [
            run(setting.module(module), setting.inputs(inputs, channels_last), setting, upstream)
            for channels_last in (False, True)
        ]

    reference = run_exact(upstream, nullcontext())
    with full_precision() if setting.device.type == "cuda" else nullcontext():
        ours = run_both_layouts()
        with use_backend("reference"):
            return [reference, *ours, *run_both_layouts(), flipped or reference]


def check(module: nn.Module, inputs: Sequence[Any], setting: Setting) -> Verdict:
    """Applies the rule to a module under the current backend, in NCHW and channels-last.

    For a tensor of a few elements, such as a scalar γ, one draw says little: PyTorch's error is
    near zero now and then by luck. If only such tensors fail, the rule is applied again, to DRAWS
    inputs as one.
    """
    reference, *runs = _sample(module, inputs, setting, seed=0)
    verdict = judge(runs[:2], reference, runs[2:])
    failed = {finding.name for finding in verdict.findings if finding.share > 1}
    if not failed or any(reference[name].numel() > FEW for name in failed):
        return verdict
    samples = [
        [reference, *runs],
        *(_sample(module, inputs, setting, seed) for seed in range(1, DRAWS)),
    ]
    reference, *runs = (
        {name: torch.cat([draw[name].flatten() for draw in draws]) for name in draws[0]}
        for draws in zip(*samples, strict=True)
    )
    return judge(runs[:2], reference, runs[2:])
