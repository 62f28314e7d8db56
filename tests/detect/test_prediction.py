"""`predict` accounts for every photo, and no limit changes a count or a score unseen."""

import json
import os

import pytest
import torch
from PIL import Image

from agrikern.cli.output import write_json
from agrikern.detect import predictor
from agrikern.models import create, storage

MODEL = """
nc: 1
anchors: [[4, 4]]
backbone: [[-1, 1, Conv, [8, 4, 4, 0]]]
head: [[[0], 1, Detect, [nc, anchors]]]
"""
PREDICT = "predict model.safetensors photos --image-size 32"


@pytest.fixture
def photos(tmp_path):
    """Three photos, and a checkpoint that finds an object in every cell of 4×4 pixels."""
    (tmp_path / "model.yaml").write_text(MODEL)
    model = create(str(tmp_path / "model.yaml"))
    head = model.model[-1].m[0]
    head.weight.data.zero_()
    head.bias.data.copy_(torch.tensor([0, 0, 0, 0, 9, 9]))
    storage.write(tmp_path / "model.safetensors", storage.Stored(model, None, {}))
    (tmp_path / "photos").mkdir()
    for stem in "abc":
        Image.new("RGB", (160, 160)).save(tmp_path / f"photos/{stem}.jpg")
    return tmp_path / "photos"


@pytest.fixture
def written(tmp_path):
    return lambda run="predict": json.loads((tmp_path / f"runs/{run}/predictions.json").read_text())


def names(entries):
    return [os.path.basename(entry["image"]) for entry in entries]


def fail_on_second_photo(monkeypatch, failure):
    run_batch = predictor.Predictor.run_batch
    steps = iter([run_batch, failure, run_batch])
    monkeypatch.setattr(predictor.Predictor, "run_batch", lambda *a, **k: next(steps)(*a, **k))


def test_every_photo_is_a_result_or_a_failure(photos, command, written):
    Image.new("RGB", (66_000, 2)).save(photos / "b-wide.png")
    Image.new("RGB", (8, 8)).save(photos / f"{'z' * 250}.jpg")
    for name in ("a.dng", "phone.heic", "empty.png", "film.mp4"):
        (photos / name).touch()
    (photos / "link.jpg").symlink_to("gone")
    code, printed, _ = command(f"{PREDICT} {photos}/a.jpg")
    report = written()
    assert names(report["images"]) == ["a.jpg", "b-wide.png", "b.jpg", "c.jpg", f"{'z' * 250}.jpg"]
    assert names(report["failures"]) == ["empty.png", "link.jpg", "phone.heic"]
    assert (code, report["interrupted"], report["images"][1]["picture"]) == (1, False, "b-wide.png")
    assert "1 .dng file(s) skipped, 1 .mp4 file(s) skipped" in printed


def test_any_error_costs_one_photo(photos, command, written, monkeypatch):
    def run_out_of_memory(*_, **__):
        raise MemoryError

    fail_on_second_photo(monkeypatch, run_out_of_memory)
    assert command(PREDICT)[0] == 1
    assert names(written()["images"]) == ["a.jpg", "c.jpg"]
    assert written()["failures"] == [
        {"image": "photos/b.jpg", "error": "photos/b.jpg: MemoryError()"}
    ]


def test_interrupted_run_says_so(photos, command, written, monkeypatch):
    left_by_a_kill = []

    def interrupt(*_, **__):
        left_by_a_kill.append(written())
        raise KeyboardInterrupt

    fail_on_second_photo(monkeypatch, interrupt)
    code, printed, _ = command(PREDICT)
    assert code != 0
    assert "Interrupted with 2 not done" in printed
    assert names(written()["failures"]) == ["b.jpg", "c.jpg"]
    for report in (*left_by_a_kill, written()):
        assert report["interrupted"]
        assert names(report["images"] + report["failures"]) == ["a.jpg", "b.jpg", "c.jpg"]


def test_failed_write_keeps_the_old_results(tmp_path, monkeypatch):
    def fill_the_disk(_):
        raise OSError("disk full")

    write_json(tmp_path / "a.json", count=1)
    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(OSError, match="disk full"):
        write_json(tmp_path / "a.json", count=2)
    assert json.loads((tmp_path / "a.json").read_text())["count"] == 1


def test_earlier_pictures_are_not_photos(photos, command, written):
    for _ in range(2):
        assert command("predict model.safetensors . --image-size 32")[0] == 0
    assert written("predict-2")["images"] == written()["images"]
    assert names(written()["images"]) == ["a.jpg", "b.jpg", "c.jpg"]


@pytest.mark.parametrize(
    ("options", "count", "truncated"),
    [("", 1600, False), ("--max-detections 1600", 1600, False), ("--max-detections 9", 9, True)],
)
def test_count_has_no_silent_limit(options, count, truncated, photos, command, written):
    line = f"predict model.safetensors photos/a.jpg --image-size 160 --no-pictures {options}"
    code, _, errors = command(line)
    (image,) = written()["images"]
    assert (code, image["count"], image["truncated"]) == (0, count, truncated)
    assert ("more objects than were kept" in errors) == truncated


def test_photo_beyond_the_capacity_of_nms_fails(photos, command, written, monkeypatch):
    monkeypatch.setattr(predictor, "MAX_CANDIDATES", 60)
    assert command(PREDICT)[0] == 1
    assert "too crowded" in written()["failures"][0]["error"]


def test_val_can_recall_a_crowded_photo(photos, command, tmp_path):
    centres = [(cell + 1) / 40 for cell in range(39)]
    lines = [f"0 {x} {y} 0.025 0.025\n" for x in centres for y in centres[:25]]
    Image.new("RGB", (160, 160)).save(tmp_path / "crowd.png")
    (tmp_path / "crowd.txt").write_text("".join(lines))
    (tmp_path / "val.txt").write_text("crowd.png")
    (tmp_path / "data.yaml").write_text("valid: val.txt\nnames: [head]")
    assert command("val model.safetensors --data data.yaml --image-size 160 --json a.json")[0] == 0
    assert json.loads((tmp_path / "a.json").read_text())["recall"] == 1
