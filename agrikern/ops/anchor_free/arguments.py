from typing import NamedTuple

from torch import Tensor

FORMS = ("centres", "corners", "rotated")  # in the order of Decoding in kernels.h


class Keypoints(NamedTuple):
    """A keypoint is (gain · logit + cell + offset) · stride, then σ(visibility) if it has that."""

    fields: int = 3  # 2 without a visibility
    gain: float = 2.0
    offset: float = 0.0


NO_KEYPOINTS = Keypoints(fields=0)


class Level(NamedTuple):
    """One level's maps, or its cells of the [B, channels, cells] results."""

    boxes: Tensor
    classes: Tensor
    extras: Tensor | None = None


class Decoding(NamedTuple):
    bins: Tensor | None
    stride: Tensor
    form: str
    keypoints: Keypoints
