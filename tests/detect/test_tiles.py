"""Slicing, for prediction and for `prepare`."""

from itertools import pairwise

import pytest
import torch

from agrikern import Predictor
from agrikern.detect.dataset import Dataset
from agrikern.detect.networks import Outputs
from agrikern.detect.photos import read_photo
from agrikern.detect.preparation import boxes_in
from agrikern.detect.tiles import tile_grid
from agrikern.detect.wheat import read_wheat
from agrikern.models import create


@pytest.mark.parametrize("size", [(6000, 4000), (640, 641), (100, 2000)])
def test_grid_covers_the_photo_with_overlap(size):
    tiles = tile_grid(size, 640, 0.2)
    for axis, length in enumerate(size):
        spans = sorted({(tile[axis], tile[axis + 2]) for tile in tiles})
        assert (spans[0][0], spans[-1][1]) == (0, length)
        assert {end - start for start, end in spans} == {min(640, length)}
        assert all(a[1] - b[0] >= 128 for a, b in pairwise(spans))


class PerfectNetwork:
    """Each object has a value of its own in the photo."""

    stride = 4

    def __call__(self, images):
        rows = torch.zeros(len(images), 256, 6)
        for found, image in zip(rows, images[..., 0], strict=True):
            for value in set(image.unique().tolist()) - {0}:
                places = (image == value).nonzero().flip(1)
                low = places.amin(0)
                high = places.amax(0) + 1
                found[value] = torch.tensor([*(low + high) / 2, *(high - low), 1, 0.9])
        return Outputs(rows=rows, logits=[])


def test_objects_on_seams_are_counted_once_and_whole():
    # In one tile; in an overlap; across a seam; where four tiles meet; longer than a tile; and two
    # that touch within an overlap.
    objects = [
        (5, 5, 20, 20),
        (84, 30, 96, 40),
        (70, 45, 130, 60),
        (150, 70, 200, 110),
        (10, 150, 250, 160),
        (82, 120, 90, 130),
        (90, 120, 98, 130),
    ]
    photo = torch.zeros(3, 180, 260, dtype=torch.uint8)
    for index, (x1, y1, x2, y2) in enumerate(objects):
        photo[:, y1:y2, x1:x2] = 2 + 2 * index
    predictor = Predictor(create("yolov5n", 1), tile=100, batch_size=4)
    predictor.network = PerfectNetwork()
    found = predictor(photo).rows
    assert sorted(map(tuple, found[:, :4].int().tolist())) == sorted(objects)


def test_box_that_spans_many_tiles_stays_in_each():
    stem = torch.tensor([[0.0, 0, 40, 600, 50]])
    for tile in tile_grid((600, 100), 100, 0):
        torch.testing.assert_close(boxes_in(tile, stem), torch.tensor([[0, 0, 0.4, 1, 0.5]]))


def test_prepare_slices_photos_and_boxes(data, command, tmp_path):
    for name, share in (("few", 0), ("all", 1)):
        assert command(f"prepare {data} --tile 48 --keep-empty {share} --out {name}")[0] == 0
    few, everything = (Dataset.read(tmp_path / name / "data.yaml") for name in ("few", "all"))
    assert few.names == ["red", "yellow"]
    assert all(len(sample.boxes) for sample in few.split("train").samples)
    assert str(few.split("val")) == str(everything.split("val"))
    samples = everything.split("train").samples
    assert any(not len(sample.boxes) for sample in samples)
    for sample in samples:
        photo = read_photo(sample.path)
        assert sample.size == (48, 48)
        assert len(sample.boxes) or photo[0].max() < 150
        for label, x1, y1, x2, y2 in (
            (sample.boxes * torch.tensor([1, 48, 48, 48, 48])).round().int().tolist()
        ):
            assert abs(photo[1, (y1 + y2) // 2, (x1 + x2) // 2].item() - 30 - 190 * label) < 40
    code, _, errors = command(f"prepare {data} --tile 48 --out few")
    assert (code, "already exists" in errors) == (2, True)


BY_BOX = """image_id,width,height,bbox,source
0,128,96,"[32.0, 24.0, 64.0, 12.0]",a
0,128,96,"[0, 0, 16, 0]",a
1,128,96,"[96,48,32,48]",b
"""
BY_IMAGE = """image_name,BoxesString,domain
0.jpg,32 24 96 36;0 0 16 0,a
1.jpg,96 48 128 96,b
2.jpg,no_box,b
"""


@pytest.mark.parametrize(
    "text",
    [
        BY_BOX,
        BY_IMAGE,
        "\ufeff" + BY_BOX.replace("\n", "\r\n") + ",,,,\r\n",
        'Wheat\n\nimage_name;BoxesString;domain\n0;"32 24 96 36;0 0 16 0;";a\n1;96 48 128 96;b',
    ],
)
def test_prepare_converts_wheat(text, data, command, tmp_path):
    (tmp_path / "train.csv").write_bytes(text.encode())
    code, printed, _ = command(
        f"prepare train.csv --images {data.parent}/images/train --val-share 0 --out wheat"
    )
    samples = Dataset.read(tmp_path / "wheat/data.yaml").split("train").samples
    assert (code, "1 of no size dropped" in printed) == (0, True)
    assert [s.boxes.tolist() for s in samples] == [
        [[0, 0.25, 0.25, 0.75, 0.375]],
        [[0, 0.75, 0.5, 1, 1]],
        [],
    ][: len(samples)]
    assert len(samples) == 2 + ("no_box" in text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n", "the header must have"),
        (BY_IMAGE.replace("96 48 128 96", "96 48 128"), "line 3: a box must be 4 numbers"),
        (
            BY_IMAGE.replace("96 48 128 96", "96 48 32 48"),
            "line 3: the box (96, 48) to (32, 48) is reversed",
        ),
        (BY_IMAGE.replace("1.jpg", "../1.jpg"), "line 3: no images under"),
        (BY_BOX.replace('"', ""), "line 2: has 8 cells"),
        (BY_BOX.replace("128", "1.280"), "line 2: width must be a whole number"),
        ("image_name,BoxesString\n0.jpg,\n", "has no boxes"),
        (
            BY_IMAGE.replace("no_box", ";".join(f"200 {y} 210 90" for y in range(11))),
            "11 of 13 boxes are outside their photo",
        ),
    ],
)
def test_bad_wheat_csv_writes_nothing(text, message, data, command, tmp_path):
    (tmp_path / "train.csv").write_text(text)
    code, _, errors = command(f"prepare train.csv --images {data.parent}/images/train --out wheat")
    assert (code, message in errors) == (2, True), errors
    assert not (tmp_path / "wheat").exists()


def test_wheat_faults_are_dropped_and_named(data, command, tmp_path):
    header = "image_name,BoxesString,domain\n"
    (tmp_path / "train.csv").write_text(
        f"{header}0.jpg,32 24 96 36;130 5 140 9;96 48 160 96,a\n"
        "1.jpg,1 1 9 9,a\n1.jpg,20 20 40 40,b\n"
        "2.jpg,0 0 64 48,a\n2.jpg,0 0 64 48,a\n"
        "3.jpg,1 1 9 9,a\n"
    )
    (tmp_path / "val.csv").write_text(f"{header}3.jpg,no_box,c\n4.jpg,1 1 9 9,c\n")
    code, printed, _ = command(
        f"prepare train.csv --val val.csv --images {data.parent}/images/train --out wheat"
    )
    assert code == 0
    samples = Dataset.read(tmp_path / "wheat/data.yaml").split("train").samples
    assert {sample.path.name: sample.boxes.tolist() for sample in samples} == {
        "0.jpg": [[0, 0.25, 0.25, 0.75, 0.375], [0, 0.75, 0.5, 1, 1]],
        "2.jpg": [[0, 0, 0, 0.5, 0.5]],
    }
    for words in (
        "Dropped 1 of the boxes of 0.jpg",
        "Dropped 1.jpg: train.csv, line 3 and train.csv, line 4",
        "Dropped 3.jpg: train.csv, line 7 and val.csv, line 2",
        "Left out 3 photo(s)",
        "1 outside the photo dropped, 1 clipped at the edge, 1 repeated row(s) dropped",
        "val: 1 images",
    ):
        assert words in printed


def test_wheat_names_match_in_either_form_of_an_accent(data, tmp_path):
    (data.parent / "images/val/0.jpg").rename(tmp_path / "e\u0301pi.jpg")
    (tmp_path / "train.csv").write_text("image_name,BoxesString\n\xe9pi,0 0 64 48", "utf-8")
    (sample,) = read_wheat({"train": tmp_path / "train.csv"}, None).splits["train"].samples
    assert sample.boxes.tolist() == [[0, 0, 0, 0.5, 0.5]]
