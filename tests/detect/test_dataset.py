"""Files as people save them give the clean file's result, or a message with the place."""

import pytest
import torch
from PIL import Image

from agrikern.detect import photos
from agrikern.detect.dataset import Dataset
from agrikern.detect.labels import read_labels
from agrikern.detect.photos import DataError, photo_size, read_photo

CLEAN = "0 0.5 0.5 0.2 0.4\n1 0.25 0.25 0.5 0.1\n"
BOXES = torch.tensor([[0, 0.4, 0.3, 0.6, 0.7], [1, 0, 0.2, 0.5, 0.3]])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        f"\ufeff{CLEAN}",
        CLEAN.replace("\n", " \n\n"),
        CLEAN.replace(" ", "\t").strip(),
        CLEAN.replace("0 ", "0.0 ", 1).replace("0.2 ", "2e-1 "),
        CLEAN + CLEAN,
        CLEAN.replace("0.25 0.25 0.5", "0.245 0.25 0.51"),
        CLEAN.replace("0.5 0.5 0.2 0.4", "0.4 0.3 0.6 0.5 0.5 0.7"),
    ],
)
def test_ordinary_label_files(text, tmp_path):
    (path := tmp_path / "a.txt").write_bytes(text.encode())
    boxes, dropped = read_labels(path, 2)
    torch.testing.assert_close(boxes, BOXES)
    assert dropped == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 0.5 0.5 0.1 0.1", "class must be a whole number from 0 to 1, got 2"),
        ("0.5 0.5 0.5 0.1 0.1", "got 0.5"),
        ("0 120 80 30 40", "got 120: these look like pixels"),
        ("0 nan 0.5 0.1 0.1", "got nan"),
        ("0 0.5 0.5 -0.2 0.1", "got -0.2"),
        ("0 0,5 0,5 0,1 0,1", "decimal points"),
        ("0 0.5 0.5 0.1 0.1 0.93", "got 6 values"),
    ],
)
def test_bad_label_stops_training_before_it_starts(line, message, data, command, tmp_path):
    (data.parent / "labels/train/3.txt").write_text(f"{CLEAN}\n{line}\n")
    code, _, errors = command(f"train yolov5n --data {data} --image-size 64")
    assert (code, errors.count("\n")) == (2, 1)
    assert "labels/train/3.txt, line 4: " in errors
    assert message in errors
    assert not (tmp_path / "runs").exists()


def test_untidy_folder(data):
    images, labels = data.parent / "images/train", data.parent / "labels/train"
    (images / "0.jpg").rename(images / "0.JPG")
    (images / "._1.jpg").write_text("resource fork")
    (labels / "classes.txt").write_text("red\nyellow\n")
    (labels / "1.txt").unlink()
    (labels / "2.txt").write_text(f"{CLEAN}0 0.5 0.5 0 0.2\n")
    assert (
        str(Dataset.read(data).split("train", 64))
        == "8 images (1 empty), 14 boxes, 1 of no size dropped"
    )


@pytest.mark.parametrize(
    "text",
    [
        "train: images/train\nnames: [no, 1.10]",
        "\ufefftrain: images\\train\r\nnc: 2\r\nnames:\r\n  1: '1.10'\r\n  0: no\r\ntest:\r\n",
        "path: images\ntrain: [train]\nnames: {'0': no, '1': 1.10}\ndownload: exit(1)",
        "train: ../images/train\nnames: [no, 1.10]",
        "train: list.txt\nnames: [no, 1.10]",
    ],
)
def test_ordinary_data_yaml(text, data):
    (data.parent / "list.txt").write_text("".join(f"./images/train/{i}.jpg\r\n" for i in range(8)))
    data.write_bytes(text.encode())
    dataset = Dataset.read(data)
    assert dataset.names == ["no", "1.10"]
    assert str(dataset.split("train")) == "8 images (0 empty), 16 boxes"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- a", "is a mapping"),
        ("train: images/train\nnc: 3\nnames: [a, b]", "nc is 3, but there are 2 names"),
        ("train: images/train\nnames: {1: a, 2: b}", "keys of names must be 0 to 1"),
        ("train: images/train\nnames: a, b", "names must be a list"),
        ("train: nowhere\nnames: [a, b]", "nowhere does not exist"),
        ("train: labels\nnames: [a, b]", "has no images"),
        ("val: images/val\nnames: [a, b]", "has no train split"),
    ],
)
def test_bad_data_yaml(text, message, data):
    data.write_text(text)
    with pytest.raises(DataError, match=f"data.yaml: .*{message}"):
        Dataset.read(data).split("train")


def test_photos_read_as_a_viewer_shows_them(tmp_path):
    grey = torch.arange(0, 240, 5, dtype=torch.uint8).view(6, 8)
    image, exif = Image.fromarray(grey.numpy()), Image.Exif()
    exif[photos.ORIENTATION] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(grey.numpy().astype("uint16") * 257).save(tmp_path / "deep.png")
    for mode, suffix in (("L", "png"), ("RGBA", "png"), ("P", "bmp"), ("CMYK", "tif")):
        image.convert(mode).save(tmp_path / f"{mode}.{suffix}")
    for path in photos.find_photos(tmp_path):
        assert photo_size(path) == (8, 6)
        assert torch.equal(read_photo(path), grey.expand(3, 6, 8)), path
        assert read_photo(path, 16).shape == (3, 12, 16)


@pytest.mark.parametrize("spoil", [lambda b: b[: len(b) // 2], lambda _: b"", lambda _: b"<html>"])
def test_broken_image_is_named(spoil, data):
    path = data.parent / "images/train/5.jpg"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(DataError, match=r"5\.jpg: not a whole image"):
        Dataset.read(data).split("train", 64)


@pytest.mark.parametrize("side", [13_000, 50_000])
def test_huge_image_is_refused_from_its_header(side, tmp_path):
    Image.new("L", (8, 8)).save(path := tmp_path / "a.bmp")
    content = bytearray(path.read_bytes())
    content[18:26] = side.to_bytes(4, "little") * 2
    path.write_bytes(content)
    with pytest.raises(DataError, match="160,000,000 pixels at most"):
        read_photo(path)
