"""Training images: a mosaic of four photos, scaled and shifted, with a colour change and a flip."""

import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils import data

from agrikern.detect.dataset import Sample
from agrikern.detect.labels import centered
from agrikern.models.letterboxing import GREY, resized

SCALE = 0.5
SHIFT = 0.1
FLIP = 0.5
HSV_GAINS = (0.015, 0.7, 0.4)
MIN_SIDE, MIN_VISIBLE, MAX_ASPECT = 2, 0.1, 100  # of a box that stays


def _span(
    start: int, length: int, size: int, scale: float, shift: float
) -> tuple[int, int, int, int]:
    """Along one axis: the part of a photo that shows, and where that part lands.

    The photo begins at `start` on a canvas of 2·size, whose middle goes to `shift`.
    """
    low = max(start, 0, math.floor(size - shift / scale))
    high = min(start + length, 2 * size, math.ceil(size + (size - shift) / scale))
    return (
        low - start,
        high - start,
        round((low - size) * scale + shift),
        round((high - size) * scale + shift),
    )


def mosaic(
    photos: Sequence[Tensor], boxes: Sequence[Tensor], size: int, rng: random.Random
) -> tuple[Tensor, Tensor]:
    """The four meet at a random point. Only what shows is resampled, and only once.

    Returns a [3, size, size] image, and [n, 5] of class and corners in its pixels.
    """
    middle = [int(rng.uniform(size / 2, 3 * size / 2)) for _ in "xy"]
    scale = rng.uniform(1 - SCALE, 1 + SCALE)
    shifts = [size * rng.uniform(0.5 - SHIFT, 0.5 + SHIFT) for _ in "xy"]
    image = torch.full((size, size, 3), GREY, dtype=torch.uint8).permute(2, 0, 1)
    kept = [boxes[0][:0]]
    for index, (photo, own) in enumerate(zip(photos, boxes, strict=True)):
        height, width = photo.shape[1:]
        x0, x1, left, right = _span(
            middle[0] - width * (index % 2 == 0), width, size, scale, shifts[0]
        )
        y0, y1, top, bottom = _span(
            middle[1] - height * (index < 2), height, size, scale, shifts[1]
        )
        window = [max(left, 0), max(top, 0), min(right, size), min(bottom, size)]
        if window[2] <= window[0] or window[3] <= window[1]:
            continue
        patch = resized(photo[:, y0:y1, x0:x1], (bottom - top, right - left), antialias=False)
        image[:, window[1] : window[3], window[0] : window[2]] = patch[
            :, window[1] - top : window[3] - top, window[0] - left : window[2] - left
        ]
        across = (right - left) / (x1 - x0)
        down = (bottom - top) / (y1 - y0)
        gain, offset, low, high = torch.tensor(
            [
                [width * across, height * down],
                [left - x0 * across, top - y0 * down],
                window[:2],
                window[2:],
            ]
        ).repeat(1, 2)
        whole = own[:, 1:] * gain + offset
        shown = whole.clamp(low, high)
        sides = shown[:, 2:] - shown[:, :2]
        area = (whole[:, 2:] - whole[:, :2]).prod(1)
        stays = (sides.amin(1) > (sides.amax(1) / MAX_ASPECT).clamp(min=MIN_SIDE)) & (
            sides.prod(1) > MIN_VISIBLE * area
        )
        kept.append(torch.cat((own[:, :1], shown), 1)[stays])
    return image, torch.cat(kept)


def scale_hsv(image: Tensor, hue: float, saturation: float, value: float) -> Tensor:
    """Multiplies each of H, S and V of a uint8 [3, H, W] image."""
    rgb = image.contiguous().float()
    red, green, blue = rgb
    top = torch.maximum(torch.maximum(red, green), blue)
    chroma = top - torch.minimum(torch.minimum(red, green), blue)
    # The hue, in sixths of a turn from red: 0 to 3 by way of green, or as far back by way of blue.
    sixths = torch.where(
        top == red, (green - blue).abs_(), 2 * chroma + (torch.minimum(green, blue) - red)
    ).div_(chroma.clamp(min=1))
    sixths = torch.where(green < blue, 6 - sixths, sixths).mul_(hue)
    new_top = (top * value).clamp_(max=255)
    new_chroma = (chroma * saturation).div_(top.clamp_(min=1)).clamp_(max=1).mul_(new_top)
    # Each channel falls from the top by the chroma, as the hue leaves its own: 0, 2 or 4.
    away = (sixths - torch.tensor([0.0, 2, 4])[:, None, None]).abs_()
    away = torch.minimum(away, (6 - away).abs_()).sub_(1).clamp_(0, 1)
    return torch.addcmul(new_top + 0.5, away, new_chroma, value=-1).byte()


class TrainingImages(data.Dataset[tuple[Tensor, Tensor]]):
    """An item's key is (epoch, index), and its random numbers depend on that and the seed alone.

    So a run repeats with any number of workers, and after a resume.
    """

    def __init__(self, samples: Sequence[Sample], size: int, seed: int) -> None:
        self.samples = samples
        self.size = size
        self.seed = seed

    def __getitem__(self, key: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """A uint8 [size, size, 3] image, and [n, 5] of class, centre and size as shares of it."""
        rng = random.Random(f"{self.seed} {key}")
        four = rng.sample([self.samples[key[1]], *rng.choices(self.samples, k=3)], 4)
        image, boxes = mosaic(
            [s.photo(self.size) for s in four], [s.boxes for s in four], self.size, rng
        )
        image = scale_hsv(image, *(1 + rng.uniform(-gain, gain) for gain in HSV_GAINS))
        boxes[:, 1:] = centered(boxes[:, 1:]) / self.size
        if rng.random() < FLIP:
            image = image.flip(2)
            boxes[:, 1] = 1 - boxes[:, 1]
        return image.permute(1, 2, 0), boxes


def collate(items: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The images, and the targets as the losses take them."""
    targets = [
        torch.cat((torch.full((len(boxes), 1), index), boxes), 1)
        for index, (_, boxes) in enumerate(items)
    ]
    return torch.stack([image for image, _ in items]), torch.cat(targets)
