"""A declared input to an op, a layer or a model. Tests, `verify` and `bench` all run these."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

Shape = tuple[int, ...]
NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm)
# Of a random weight's variance. At 2, Ghost's linear convs push logits into the thousands.
GAIN = 1.4

# (channels, side) of YOLOv5s's three outputs at 640².
PYRAMID = {"p3": (128, 80), "p4": (256, 40), "p5": (512, 20)}


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    module: Callable[[], nn.Module]
    shapes: Sequence[Shape | list[Shape]]  # one per argument; a list is a list argument
    timed: bool = False  # a real size, which `bench` times; otherwise small and awkward
    trainable: bool = True
    keeps_weights: bool = False  # a user's checkpoint, which `build` does not randomise
    at_shape: "Callable[[Shape], Case] | None" = None  # the same kind of case for another input

    def input_shapes(self, batch_size: int | None = None) -> list[list[int]]:
        shapes = tree_leaves(list(self.shapes), is_leaf=_is_shape)
        return [[batch_size or shape[0], *shape[1:]] for shape in shapes]

    def build(self, batch_size: int | None = None) -> tuple[nn.Module, tuple[Any, ...]]:
        """A module with every parameter and statistic randomised, and its inputs. Seeded."""
        generator = torch.Generator().manual_seed(0)
        module = self.module()
        if not self.keeps_weights:
            randomize(module, generator)

        def draw(shape: Shape) -> Tensor:
            sample = torch.rand if self.keeps_weights else torch.randn  # trained on images
            return sample((batch_size or shape[0], *shape[1:]), generator=generator)

        return module, tree_map(draw, tuple(self.shapes), is_leaf=_is_shape)


def timed_cases(at_shape: Callable[[Shape], Case], shapes: Mapping[str, Shape]) -> list[Case]:
    """One kind of case at real sizes, each with its key added to the name."""
    cases = {size: at_shape(shape) for size, shape in shapes.items()}
    return [
        replace(case, name=f"{case.name}-{size}".strip("-"), timed=True, at_shape=at_shape)
        for size, case in cases.items()
    ]


def pyramid(width: float = 1, scale: int = 1) -> dict[str, Shape]:
    """A batch of each level's maps, with `width` times the channels and `scale` times the side."""
    return {
        level: (4, int(width * channels), scale * side, scale * side)
        for level, (channels, side) in PYRAMID.items()
    }


def halved(shape: Shape) -> Shape:
    """The map that an upsample brings to this shape."""
    batch, channels, height, width = shape
    if height % 2 or width % 2:
        raise ValueError(f"it reads an upsampled map, so it needs even sides, got {height}×{width}")
    return batch, channels, height // 2, width // 2


def _is_shape(value: object) -> bool:
    return isinstance(value, tuple) and isinstance(value[0], int)


class Call(nn.Module):
    """An op as a module: `function(self, *inputs)`, with the given parameters and children."""

    def __init__(self, function: Callable[..., Any], **members: nn.Module | Shape | None) -> None:
        super().__init__()
        self.function = function
        for name, member in members.items():
            is_shape = isinstance(member, tuple)
            setattr(self, name, nn.Parameter(torch.empty(member)) if is_shape else member)  # type: ignore[arg-type]

    def forward(self, *inputs: Any) -> Any:
        return self.function(self, *inputs)


@torch.no_grad()
def randomize(module: nn.Module, generator: torch.Generator) -> None:
    """Redraws every parameter and running statistic, at scales that keep a deep net's signal.

    Several blocks start as the identity, which would hide a wrong kernel.
    """
    for owner in module.modules():
        for name, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            is_statistic = name in ("running_mean", "running_var", "weight_gamma")
            if tensor is None or not (is_statistic or isinstance(tensor, nn.Parameter)):
                continue
            normal = torch.randn(tensor.shape, generator=generator, device="cpu")
            near_one = 0.5 + torch.rand(tensor.shape, generator=generator, device="cpu")
            if name == "running_var":
                tensor.copy_(near_one)
            elif name == "weight_gamma":  # the scale of SAC's standardised weight
                tensor.copy_(
                    near_one * (GAIN / owner.get_parameter("weight")[0].numel()) ** 0.5 / 2
                )
            elif name == "scale" and hasattr(owner, "codewords"):
                # Wider apart, one of EVC's codewords takes every pixel and the rest get none.
                tensor.copy_(-near_one / owner.get_parameter("codewords").shape[1])
            elif name == "bias" and isinstance(owner, nn.BatchNorm1d):
                # EVC's ReLU after it sees sums over all pixels, which no input moves off its kink.
                tensor.copy_(4 * normal.sign())
            elif name == "weight" and isinstance(owner, NORMS):
                tensor.copy_(near_one * normal.sign())
            elif tensor.ndim == 4 and tensor[0].numel() == 1:
                # Batch statistics cancel a 1×1 depthwise weight, and its gradient with it, unless
                # the variance that it leaves is as small as the norm's eps.
                tensor.copy_(near_one * normal.sign())
                tensor[::2] *= 0.01
            elif tensor.ndim > 1:
                tensor.copy_(normal * (GAIN / tensor[0].numel()) ** 0.5)
            else:
                tensor.copy_(0.5 * normal)
