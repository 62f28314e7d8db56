"""Files as people save them give the clean file's result, or a message with the place."""

import pytest
import torch

from agrikern.detect.dataset import Dataset
from agrikern.detect.labels import read_labels
from agrikern.detect.photos import DataError
from tests.orchard import write_dataset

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
    labels = read_labels(path, 2)
    torch.testing.assert_close(labels.boxes, BOXES)
    assert not labels.notes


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
        ("0 0.9 0.5 0.8 0.2", "passes the edge by 30%"),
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
        "train: discs/images/train\nnames: [no, 1.10]",
        "path: ../../discs\nTrain: images/train\nnames: [no, 1.10]",
        "train: renamed-3/images/train\nnames: [no, 1.10]\nroboflow: {version: 3}",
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
        ("train: other/images/train\nnames: [a, b]", "does not exist"),
        ("train: [images/train, labels]\nnames: [a, b]", "has no images"),
        ("train: images/train\ntrain: images/val\nnames: [a, b]", "line 1: train is given twice"),
        ("train: images/train\nnames: {0: a, 1: b, 1: c}", "1 is given twice"),
        ("train: images/train\nnames: [a, b]\nkpt_shape: 17", "kpt_shape must be"),
    ],
)
def test_bad_data_yaml(text, message, data):
    data.write_text(text)
    with pytest.raises(ValueError, match=f"data.yaml: .*{message}"):
        Dataset.read(data).split("train")


@pytest.mark.parametrize("spoil", [lambda b: b[: len(b) // 2], lambda _: b"", lambda _: b"<html>"])
def test_broken_image_is_named(spoil, data):
    path = data.parent / "images/train/5.jpg"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(DataError, match=r"5\.jpg: not a whole image"):
        Dataset.read(data).split("train", 64)


@pytest.mark.parametrize("keypoints", ["0.5 0.4", "0.5 0.4 2", "0 0 0 0.5 0.4 1", "1.3 -0.2"])
def test_pose_labels_give_their_box(keypoints, data):
    shape = {2: [1, 2], 3: [1, 3], 6: [2, 3]}[len(keypoints.split())]
    data.write_text(f"{data.read_text()}kpt_shape: {shape}\n")
    for path in (data.parent / "labels/val").iterdir():
        path.write_text(CLEAN.replace("\n", f" {keypoints}\n"))
    torch.testing.assert_close(Dataset.read(data).split("val").samples[0].boxes, BOXES)
    path.write_text("0 0.5 0.5 0.1 0.1 0.2 0.2 0.3 0.3\n")
    with pytest.raises(DataError, match="line 1: kpt_shape asks for"):
        Dataset.read(data).split("val")


@pytest.mark.parametrize("keypoints", [".8 .76", ".8 .76 2", ".8 .76 2 0 0 0", ".8 .76 1 .8 .8 1"])
def test_pose_labels_without_kpt_shape_are_not_polygons(keypoints, data):
    (data.parent / "labels/val/0.txt").write_text(f"0 .8 .8 .1 .1 {keypoints}\n")
    with pytest.raises(DataError, match="kpt_shape"):
        Dataset.read(data).split("val")


def test_polygons_anywhere_in_the_photo_are_not_poses(data):
    centres = torch.rand(200, 1, 2) * 0.8 + 0.1
    polygons = centres + (torch.rand(200, 4, 2) - 0.5) * 0.2
    lines = [f"0 {' '.join(map(str, row))}" for row in polygons.flatten(1).tolist()]
    (data.parent / "labels/val/0.txt").write_text("\n".join(lines))
    boxes = Dataset.read(data).split("val").samples[0].boxes
    torch.testing.assert_close(boxes[:, 1:], torch.cat((polygons.amin(1), polygons.amax(1)), 1))


def test_small_overhang_is_clipped_and_counted(data):
    (data.parent / "labels/val/0.txt").write_text("0 0.95 0.5 0.2 0.2\n")
    split = Dataset.read(data).split("val")
    torch.testing.assert_close(split.samples[0].boxes, torch.tensor([[0, 0.85, 0.4, 1, 0.6]]))
    assert str(split) == "4 images (0 empty), 7 boxes, 1 clipped at the edge"


@pytest.mark.parametrize(
    "renames",
    [
        {"labels/val/0.txt": "labels/val/0.TXT"},
        {"labels/val/0.txt": "labels/val/0.jpg.txt"},
        {"labels/val/0.txt": "images/val/0.Txt"},
        {"labels/val/0.txt": "labels/val/img.txt", "images/val/0.jpg": "images/val/IMG.JPG"},
        {"labels/val/0.txt": "labels/val/\xe9.txt", "images/val/0.jpg": "images/val/e\u0301.jpg"},
        {"labels/val": "labels/Val", "labels": "Labels"},
    ],
)
def test_label_files_in_any_spelling(renames, data):
    for old, new in renames.items():
        (data.parent / old).rename(data.parent / new)
    assert str(Dataset.read(data).split("val")) == "4 images (0 empty), 8 boxes"


def test_two_label_files_for_one_photo_are_refused(data):
    (data.parent / "labels/val/0.jpg.txt").write_text(CLEAN)
    with pytest.raises(DataError, match=r"both label 0\.jpg"):
        Dataset.read(data).split("val")


def test_unused_files_are_counted(data):
    (data.parent / "images/val/0.jpg").rename(data.parent / "images/val/0.HEIC")
    assert str(Dataset.read(data).split("val")) == (
        "3 images (0 empty), 6 boxes, 1 label file(s) without a photo, 1 .heic file(s) skipped"
    )


@pytest.mark.parametrize("entry", ["[images/train, images/val]", "images", "list.txt"])
def test_folder_without_labels_is_refused_until_marked_as_background(entry, data):
    photos = data.parent.glob("images/*/*.jpg")
    (data.parent / "list.txt").write_text("\n".join(map(str, photos)))
    data.write_text(f"train: {entry}\nnames: [a, b]")
    for path in (data.parent / "labels/val").iterdir():
        path.unlink()
    with pytest.raises(DataError, match=r"no image in .*images/val has a label file"):
        Dataset.read(data).split("train")
    (data.parent / "labels/val/0.txt").touch()
    assert str(Dataset.read(data).split("train")) == "12 images (4 empty), 16 boxes"


@pytest.mark.parametrize("entry", ["images/train", "list.txt"])
def test_working_folder_never_stands_in_for_a_missing_path(entry, data, tmp_path, monkeypatch):
    monkeypatch.chdir(data.parent)
    (tmp_path / "list.txt").write_text("images/train/0.jpg")
    (tmp_path / "data.yaml").write_text(f"train: {entry}\nnames: [a, b]")
    with pytest.raises(DataError, match="does not exist; paths start from"):
        Dataset.read(tmp_path / "data.yaml").split("train")


def test_roboflow_export_ignores_its_neighbours(data, tmp_path):
    write_dataset(tmp_path, train=1, val=1)
    data.write_text("train: ../images/train\nnames: [a, b]\nroboflow: {version: 1}")
    assert len(Dataset.read(data).split("train").samples) == 8


@pytest.mark.parametrize("link", ["images/val/day2", "images/val/9.jpg", "labels/val/0.txt"])
def test_broken_link_is_named(link, data, command):
    (data.parent / link).unlink(missing_ok=True)
    (data.parent / link).symlink_to("unmounted")
    code, _, errors = command(f"prepare {data} --tile 128 --out tiles")
    assert (code, link in errors) == (2, True)


def test_text_pasted_from_other_systems(data):
    (data.parent / "images/val/0.jpg").rename(data.parent / "images/val/e\u0301.jpg")
    (data.parent / "list.txt").write_text('"images\\val\\\xe9.jpg"', "utf-8")
    data.write_text("val: list.txt\nnames: [bud, open\xa0flower]", "utf-8")
    dataset = Dataset.read(data)
    assert dataset.names == ["bud", "open flower"]
    assert [sample.path.name for sample in dataset.split("val").samples] == ["e\u0301.jpg"]
