from collections.abc import Callable

import torch
from torch import Tensor

from agrikern.ops import ciou_loss, siou_loss
from agrikern.parity.case import Call, Case, Shape, timed_cases


def _boxes(x: Tensor) -> Tensor:
    """One box per pixel of a map of four channels. Most pairs overlap."""
    center, size = x.permute(0, 2, 3, 1).flatten(0, 2).split(2, 1)
    half = 0.5 + size.square()
    return torch.cat((center - half, center + half), 1)


def case(name: str, shape: Shape, *losses: Callable[..., Tensor], timed: bool = False) -> Case:
    if shape[1] != 4:
        raise ValueError(f"it takes a box from each pixel, so it needs 4 channels, got {shape[1]}")

    def call(_: object, pred: Tensor, target: Tensor) -> Tensor:
        pair = _boxes(pred), _boxes(target.detach() if timed else target)
        return torch.cat([loss(*pair) for loss in losses])

    return Case(name, lambda: Call(call), [shape, shape], timed)


CASES = [
    case("both", (2, 4, 7, 9), ciou_loss, siou_loss),
    case("ciou", (1, 4, 17, 19), ciou_loss),
    case("siou", (3, 4, 5, 23), siou_loss),
    *timed_cases(
        lambda shape: case("ciou", shape, ciou_loss, timed=True), {"8000": (16, 4, 20, 25)}
    ),
    *timed_cases(
        lambda shape: case("siou", shape, siou_loss, timed=True), {"8000": (16, 4, 20, 25)}
    ),
]
