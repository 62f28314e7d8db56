"""Compares a host's loss with ours in fp64: values and gradients, on real and on hard batches."""

import copy
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from agrikern.detect.loss_state import NotShownEqual, Snapshot

# The hosts sum their terms in fp32, and place the 1e-7 of their IoU differently from ours.
TOLERANCE = 1e-5
# Of the last axis. Each is compared alone, since their gradients differ by orders of magnitude.
PARTS = {"box": slice(0, 4), "objectness": slice(4, 5), "class": slice(5, None)}
READS_VALUES = {
    *("__array__", "__bool__", "__float__", "__int__", "allclose", "equal", "is_nonzero"),
    *("item", "numpy", "tolist"),
}

Loss = Callable[[Sequence[Tensor], Tensor], tuple[Tensor, Tensor]]


class Batch(NamedTuple):
    predictions: Sequence[Tensor]
    targets: Tensor

    def first_images(self, count: int) -> "Batch":
        targets = self.targets[self.targets[:, 0] < count]
        return Batch([level[:count] for level in self.predictions], targets)


def hard_batches(like: Sequence[Tensor]) -> Iterator[Batch]:
    """With no target, one, and a crowd of every size and aspect, many of them sharing a cell."""
    generator = torch.Generator().manual_seed(0)
    _, anchors, _, _, features = like[0].shape

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")

    for count, spread in ((0, 2), (1, 2), (40, 12), (1500, 4)):
        # The real grids, since a target's size in cells decides which anchors it matches.
        levels = [
            spread * (2 * uniform(2, anchors, *level.shape[2:4], features) - 1) for level in like
        ]
        for level in levels:  # in a box of almost no size, the place of that 1e-7 would matter
            level[..., 2:4].clamp_(min=-2)
        labels = (uniform(count, 2) * torch.tensor([2, features - 5], device="cpu")).floor()
        centers = uniform(count, 2)
        centers[::7] = (centers[::7] * 8).round() / 8  # on the borders of cells and of the image
        sizes = 1000 ** -uniform(count, 1) * 4 ** -uniform(count, 2)
        twins = torch.cat((labels, centers, 0.8 * sizes), 1)[: count // 4]
        targets = torch.cat((torch.cat((labels, centers, sizes), 1), twins))
        device = like[0].device
        yield Batch([level.to(device) for level in levels], targets.to(device))


class _Watch(TorchFunctionMode):
    """Stops a loss that brings a tensor's value into Python, where it could choose a branch.

    It also settles writes to one cell, which race on a GPU and on several threads: the last wins.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in READS_VALUES:
            raise NotShownEqual(f"it reads a tensor's value in Python, with {name}")
        if name == "__setitem__":
            tensor, index, values = args
            args = (tensor, index, _last_at_each_cell(tensor, index, values))
        return func(*args, **(kwargs or {}))


def _last_at_each_cell(tensor: Tensor, index: Any, values: Any) -> Any:
    def is_vector(value: Any) -> bool:
        return isinstance(value, Tensor) and value.ndim == 1 and value.shape == values.shape

    if not (is_vector(values) and isinstance(index, tuple) and len(index) == tensor.ndim):
        return values
    if not all(is_vector(each) and each.dtype is torch.int64 for each in index):
        return values
    cells, cell_of = torch.stack(index).unique(dim=1, return_inverse=True)
    order = torch.arange(len(values), device=values.device)
    last = order.new_zeros(cells.shape[1]).scatter_reduce_(0, cell_of, order, "amax")
    return values[last[cell_of]]


def _evaluate(loss: Loss, batch: Batch) -> dict[str, Tensor]:
    leaves = [x.detach().to(torch.float64, copy=True).requires_grad_() for x in batch.predictions]
    given = [leaf.clone() for leaf in leaves]
    predictions = list(given)
    targets = batch.targets.to(torch.float64, copy=True)
    total, items = loss(predictions, targets)
    is_untouched = (
        list(map(id, predictions)) == list(map(id, given))
        and all(map(torch.equal, given, leaves))
        and torch.equal(targets, batch.targets.double())
    )
    if not is_untouched:
        raise NotShownEqual("it writes to its arguments")
    if items.requires_grad:
        raise NotShownEqual("its loss items carry gradients")
    results = {"total": total.detach(), "loss items": items}
    for level, gradient in enumerate(torch.autograd.grad(total.sum(), leaves)):
        for part, columns in PARTS.items():
            results[f"{part} gradient of level {level}"] = gradient[..., columns]
    return results


def _generator_states(device: torch.device) -> list[Tensor]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *on_gpu]


def results_of_host(loss: object, call: FunctionType, batch: Batch) -> dict[str, Tensor]:
    """From a copy of the loss. Raises NotShownEqual if it does more than compute them."""
    twin = copy.deepcopy(loss)
    before = Snapshot(twin, call)
    device = batch.predictions[0].device

    def watched(predictions: Sequence[Tensor], targets: Tensor) -> tuple[Tensor, Tensor]:
        with _Watch():
            return call(twin, predictions, targets)

    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        states = _generator_states(device)
        results = _evaluate(watched, batch)
        if not all(map(torch.equal, states, _generator_states(device))):
            raise NotShownEqual("it draws random numbers")
    if Snapshot(twin, call).facts != before.facts:
        raise NotShownEqual("it changes its state as it runs")
    return results


def difference(ours: Loss, batch: Batch, expected: dict[str, Tensor]) -> str | None:
    """The first result of ours that differs. Every element counts, so one edited box shows."""
    for name, result in _evaluate(ours, batch).items():
        wanted = expected[name].double()
        if wanted.shape != result.shape:
            return name
        if not wanted.numel():
            continue
        scale = wanted.abs().max() if "gradient" in name else wanted.abs()
        if not ((result - wanted).abs() <= TOLERANCE * scale).all():
            return name
    return None
