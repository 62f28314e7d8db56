"""The model that a new run starts from."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import nn

from agrikern.detect.dataset import Sample
from agrikern.detect.losses import DEFAULTS
from agrikern.detect.recipe import Settings
from agrikern.layers import Conv, Detect, IDetect, SAConv2d
from agrikern.models import Detector, create, load
from agrikern.models.catalog import is_checkpoint
from agrikern.models.checkpoint import load_weights
from agrikern.models.transfer import Transfer, transfer

# Unrelated models agree in some rows by chance: a third of yolov7-tiny fits a twentieth of yolov7.
# Related ones share a tenth of the parameters of each, or else half of the smaller one's.
MIN_SHARE_OF_EACH = 0.1
MIN_SHARE_OF_ONE = 0.5
SMALL_GAMMA = 0.1


class Start(NamedTuple):
    model: Detector
    restored_norms: list[str]  # BNs that a fused checkpoint lacked, and that need `calibrate`


def starting_model(settings: Settings, names: Sequence[str], say: Callable[[str], None]) -> Start:
    torch.manual_seed(settings.seed)
    source: Detector | None
    if is_checkpoint(settings.model):
        if settings.weights:
            raise ValueError("--weights goes with a model's name or YAML, not with a checkpoint")
        source = load(settings.model)
        model = Detector(source.yaml | {"nc": len(names)}, origin=settings.model)
    else:
        source = load_weights(settings.weights) if settings.weights else None
        model = create(settings.model, len(names))
    head = model.model[-1]
    if not isinstance(head, Detect) or model.in_channels != 3:
        raise ValueError(
            f"{settings.model}: a model to train takes 3 channels and ends in Detect or IDetect"
        )
    if head.nc != len(names):
        raise ValueError(
            f"{settings.model}: its last row fixes {head.nc} classes, and the data has "
            f"{len(names)}; write nc there"
        )
    restored_norms = []
    if source:
        taken = transfer(source, model)
        _report(taken, settings, say)
        restored_norms = taken.restored_norms
        if not settings.weights:  # a host's autoanchor changes the buffers, and not the YAML
            for name, anchors in head.named_buffers(recurse=False):
                anchors.copy_(source.model[-1].get_buffer(name))
    elif isinstance(head, IDetect):
        _start_nearly_linear(model)
    if not head.anchors.all():
        raise ValueError(f"{settings.model}: its anchors are a count; list their sizes in pixels")
    stride = int(model.stride.max())
    if settings.image_size % stride or settings.image_size < 2 * stride:
        raise ValueError(
            f"the image size must be a multiple of {stride}, from {2 * stride} on, got "
            f"{settings.image_size}"
        )
    model.names = dict(enumerate(names))
    model.image_size = settings.image_size
    return Start(model, restored_norms)


def _start_nearly_linear(model: Detector) -> None:
    """YOLOv7 has no residuals, so each BN and SiLU magnifies the gradient on its way to the stem.

    At γ = 1 its norm is near 1,000, and clipping that to 10 leaves the head a hundredth of its
    step. A small γ keeps SiLU near x / 2, where the gradient does not grow.
    """
    for block in model.modules():
        if isinstance(block, Conv | SAConv2d) and isinstance(block.act, nn.SiLU):
            nn.init.constant_(block.get_parameter("bn.weight"), SMALL_GAMMA)


def _report(taken: Transfer, settings: Settings, say: Callable[[str], None]) -> None:
    """Says what was taken, or refuses weights of which next to nothing fits."""
    origin = settings.weights or settings.model
    shares = taken.share, taken.share_of_source
    if min(shares) < MIN_SHARE_OF_EACH and max(shares) < MIN_SHARE_OF_ONE:
        raise ValueError(
            f"{origin}: only {taken.share_of_source:.1%} of its parameters fit {settings.model}, "
            f"and they fill {taken.share:.1%} of it. Use weights of the same family and width, or "
            "leave out --weights"
        )
    say(f"took {taken.share:.1%} of the parameters from {origin}")
    for label, rows in (("random", taken.random_rows), ("partly random", taken.partial_rows)):
        if rows:
            say(f"rows left {label}: {', '.join(rows)}")
    if taken.restored_norms:
        say(f"it is fused, so {len(taken.restored_norms)} BNs are refitted to the first batch")


def share_without_anchor(model: Detector, samples: Sequence[Sample], image_size: int) -> float:
    """Of the boxes: those too unlike every anchor to be learnt."""
    sizes = torch.cat(
        [
            (s.boxes[:, 3:] - s.boxes[:, 1:3]) * torch.tensor(s.size) * image_size / max(s.size)
            for s in samples
        ]
    )
    ratios = (
        sizes[:, None] / (model.model[-1].anchors * model.stride.view(-1, 1, 1)).flatten(0, 1).cpu()
    )
    return float(
        (torch.maximum(ratios, 1 / ratios).amax(2).amin(1) >= DEFAULTS["anchor_t"]).float().mean()
    )
