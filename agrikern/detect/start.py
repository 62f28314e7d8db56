"""The model that a new run starts from."""

from collections.abc import Callable, Sequence

import torch

from agrikern.detect.dataset import Sample
from agrikern.detect.losses import DEFAULTS
from agrikern.detect.recipe import Settings
from agrikern.layers import Detect
from agrikern.models import Detector, create, load
from agrikern.models.catalog import is_checkpoint


def starting_model(
    settings: Settings, names: Sequence[str], say: Callable[[str], None]
) -> Detector:
    torch.manual_seed(settings.seed)
    source = load(settings.weights) if settings.weights else None
    if is_checkpoint(settings.model):
        if source:
            raise ValueError("--weights goes with a model's name or YAML, not with a checkpoint")
        source = load(settings.model)
        model = Detector(source.yaml | {"nc": len(names)}, origin=settings.model)
    else:
        model = create(settings.model, len(names))
    if not isinstance(model.model[-1], Detect) or model.in_channels != 3:
        raise ValueError(
            f"{settings.model}: a model to train takes 3 channels and ends in Detect or IDetect"
        )
    if source:
        taken = _transfer(source, model, with_anchors=not settings.weights)
        say(
            f"took {taken} of {len(model.state_dict())} tensors from "
            f"{settings.weights or settings.model}"
        )
    if not model.model[-1].anchors.all():
        raise ValueError(f"{settings.model}: its anchors are a count; list their sizes in pixels")
    if (
        settings.image_size % (stride := int(model.stride.max()))
        or settings.image_size < 2 * stride
    ):
        raise ValueError(
            f"the image size must be a multiple of {stride}, from {2 * stride} on, got "
            f"{settings.image_size}"
        )
    model.names, model.image_size = dict(enumerate(names)), settings.image_size
    return model


@torch.no_grad()
def _transfer(source: Detector, model: Detector, with_anchors: bool) -> int:
    """Copies what agrees in name and shape. A head for other classes keeps boxes and objectness."""
    theirs, head, taken = source.state_dict(), f"model.{len(model.model) - 1}.", 0
    for name, tensor in model.state_dict().items():
        other = theirs.get(name)
        if other is None or ("anchor" in name and not with_anchors):
            continue
        if name.startswith((f"{head}m.", f"{head}im.")) and source.nc != model.nc:
            count = model.model[-1].na
            if other.numel() * (model.nc + 5) != tensor.numel() * (source.nc + 5):
                continue
            tensor, other = (
                tensor.view(count, model.nc + 5, -1)[:, :5],
                other.reshape(count, source.nc + 5, -1)[:, :5],
            )
        if other.shape == tensor.shape:
            tensor.copy_(other)
            taken += 1
    return taken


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
