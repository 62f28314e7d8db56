"""Runs a module in one device, dtype and mode, and collects every tensor that is compared."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from agrikern.runtime.backend import current_backend, use_backend
from agrikern.runtime.copies import deep_copy
from agrikern.runtime.maps import is_unsafe_in_channels_last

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
            return deep_copy(module).to(self.device, dtype).train(self.mode == "training")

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

    @property
    def calls(self) -> int:
        """How many calls take a module down every path.

        The first plans, and the second runs the cached plan. On a GPU the third records CUDA
        graphs, and the fourth only replays them.
        """
        return 4 if self.device.type == "cuda" else 2


def float_tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.is_floating_point()]


@contextmanager
def _around_onednn_fault(module: nn.Module) -> Iterator[None]:
    """A check gives the plain module channels-last maps, which its user may never do."""
    convs = (part for part in module.modules() if isinstance(part, nn.Conv2d))
    is_unsafe = current_backend() == "reference" and any(
        conv.weight.is_cpu and is_unsafe_in_channels_last(conv.weight, conv.stride)
        for conv in convs
    )
    was_enabled = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = was_enabled and not is_unsafe  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = was_enabled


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
        with _around_onednn_fault(module):
            grads = torch.autograd.grad(ends, list(leaves.values()), seeds, materialize_grads=True)
        results |= {f"gradient of {name}": g for name, g in zip(leaves, grads, strict=True)}
    return {name: x.detach().to("cpu", torch.float64, copy=True) for name, x in results.items()}


def outputs_of(results: Results) -> Results:
    return {name: y for name, y in results.items() if name.startswith("output ")}


def varied(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Other values with the same range and ties. Calls take turns, so that a stale result shows."""

    def vary(x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        return 0.75 * (x.flip(3) if x.ndim == 4 else x)

    return tree_map_only(Tensor, vary, tuple(inputs))


@contextmanager
def restoring_buffers(module: nn.Module) -> Iterator[None]:
    """Undoes a call's update of BN statistics, in place, since a CUDA graph holds their address."""
    saved = {name: buffer.clone() for name, buffer in module.named_buffers()}
    yield
    with torch.no_grad():
        for name, buffer in module.named_buffers():
            if module.training and name in saved and saved[name].shape == buffer.shape:
                buffer.copy_(saved[name])
