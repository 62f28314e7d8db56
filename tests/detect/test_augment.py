import colorsys
import random

import pytest
import torch

from agrikern.detect.augment import TrainingImages, mosaic, scale_hsv
from agrikern.detect.dataset import Dataset


@pytest.mark.parametrize("gains", [(1, 1, 1), (1.015, 1.6, 1.3), (0.985, 0.4, 0.7)])
def test_hsv_is_colorsys(gains):
    image = torch.randint(256, (3, 1, 500), dtype=torch.uint8)
    image[:, 0, :3] = torch.tensor([[0, 90, 200], [0, 90, 200], [0, 90, 10]])
    expected = []
    for pixel in image[:, 0].T.tolist():
        h, s, v = (x * gain for x, gain in zip(colorsys.rgb_to_hsv(*pixel), gains, strict=True))
        expected.append(colorsys.hsv_to_rgb(h % 1, min(s, 1), min(v, 255)))
    assert (scale_hsv(image, *gains)[:, 0].T - torch.tensor(expected)).abs().max() < 0.51


def test_mosaic_boxes_lie_on_their_objects():
    photos, boxes, seen = (
        [torch.zeros(3, 64, width, dtype=torch.uint8) for width in (64, 32, 48, 64)],
        [],
        0,
    )
    for index, photo in enumerate(photos):
        photo[:, 16:40, 8:24] = 200 + 10 * index
        boxes.append(torch.tensor([[index, 8 / photo.shape[2], 0.25, 24 / photo.shape[2], 0.625]]))
    for seed in range(60):
        image, kept = mosaic(photos, boxes, 64, random.Random(seed))
        for label, *corners in kept.tolist():
            y, x = (image[0] == 200 + 10 * label).nonzero().T
            if len(x):
                found, seen = torch.stack((x.min(), y.min(), x.max() + 1, y.max() + 1)), seen + 1
                assert (found - torch.tensor(corners)).abs().max() < 1.6
    assert seen > 30


def test_items_depend_on_their_key_alone_and_flips_move_the_boxes(data):
    images = TrainingImages(Dataset.read(data).split("train").samples, 128, seed=0)
    assert all(map(torch.equal, images[0, 1], images[0, 1]))
    assert not torch.equal(images[0, 1][0], images[1, 1][0])
    for epoch in range(12):
        image, boxes = images[epoch, 0]
        for _, x, y, width, height in (boxes * 128).tolist():
            red, _, blue = image[int(y), int(x)].tolist()
            assert red > 1.2 * blue or min(width, height) < 12
