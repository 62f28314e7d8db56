import json
import signal
from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest

from agrikern.detect import video
from tests.orchard import red_square

PREDICT = "predict red.safetensors"


def write_video(path, frames, ticks=None, rotation=0):
    """Lossless, with times in tenths of a second."""
    with av.open(path, "w") as container:
        stream = container.add_stream("png", rate=10)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = "rgb24"
        if rotation:
            stream.set_display_rotation(rotation)
        for pixels, tick in zip(frames, ticks or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts = tick
            frame.time_base = Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def read_video(path):
    with closing(video.VideoReader(path)) as reader:
        return list(reader)


@pytest.fixture
def results(tmp_path):
    def read(stem="row"):
        folder = tmp_path / "runs/predict"
        lines = (folder / f"{stem}.jsonl").read_text().splitlines()
        report = json.loads((folder / "predictions.json").read_text())
        return list(map(json.loads, lines)), read_video(folder / f"{stem}.mp4"), report

    return read


@pytest.fixture
def row(tmp_path):
    """A square that moves right, filmed at an uneven rate."""
    frames = [red_square(left=16 * step, top=32) for step in range(6)]
    write_video(tmp_path / "row.mov", frames, ticks=[0, 1, 2, 7, 8, 20])
    return tmp_path / "row.mov"


def test_each_frame_has_its_boxes_its_time_and_its_picture(row, red_finder, command, results):
    assert command(f"{PREDICT} row.mov")[0] == 0
    lines, frames, report = results()
    assert [[box["box"] for box in line["boxes"]] for line in lines] == [
        [[left, 32, left + 16, 48]] for left in range(0, 96, 16)
    ]
    times = [0, 0.1, 0.2, 0.7, 0.8, 2]
    assert [line["seconds"] for line in lines] == times
    assert [frame.seconds for frame in frames] == pytest.approx(times)
    assert frames[3].pixels[40, 56].tolist() == pytest.approx([255, 0, 0], abs=30)
    assert frames[3].pixels[47, 56, 2] > 100  # the box's outline
    entry = {"video": "row.mov", "annotated": "row.mp4", "boxes": "row.jsonl", "frames": 6}
    assert (report["videos"], report["interrupted"], report["counts"]) == ([entry], False, {})


def test_a_phones_turned_video_of_odd_size(red_finder, command, results, tmp_path):
    upright = red_square(left=16, top=96, size=(128, 63))
    write_video(tmp_path / "phone.mov", [np.rot90(upright)], rotation=-90)
    assert command(f"{PREDICT} phone.mov")[0] == 0
    (line,), (frame,), _ = results("phone")
    assert line["boxes"][0]["box"] == pytest.approx([16, 96, 32, 112], abs=1)
    assert frame.pixels.shape == (128, 64, 3)


def test_ctrl_c_within_a_frame_leaves_both_files_whole(
    row, red_finder, command, results, monkeypatch
):
    encode = video.VideoResults._encode

    def encode_and_interrupt(self, *arguments):
        encode(self, *arguments)
        if self.frames == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(video.VideoResults, "_encode", encode_and_interrupt)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a runner may ignore it
    try:
        assert command(f"{PREDICT} row.mov")[0] != 0
    finally:
        signal.signal(signal.SIGINT, handler)
    lines, frames, report = results()
    assert len(lines) == len(frames) == report["videos"][0]["frames"] == 3
    assert report["interrupted"]


def test_damaged_videos_fail_and_keep_their_good_frames(row, red_finder, command, results):
    content = row.read_bytes()
    last = content.rindex(b"\x89PNG")
    row.write_bytes(content[:last] + bytes(40) + content[last + 40 :])
    row.with_name("empty.mp4").touch()
    code, _, errors = command(f"{PREDICT} empty.mp4 row.mov")
    lines, frames, report = results()
    assert (code, len(lines), len(frames)) == (1, 5, 5)
    assert [failure["video"] for failure in report["failures"]] == ["empty.mp4", "row.mov"]
    assert "row.mov: cannot be read after 5 frames" in errors


def test_a_device_is_opened_as_a_camera(row, red_finder, command, results, monkeypatch):
    open_file = av.open
    camera = row.with_name("video0")
    camera.touch()
    monkeypatch.setattr(type(camera), "is_char_device", lambda path: path.name == "video0")
    monkeypatch.setattr(
        av,
        "open",
        lambda *a, **k: open_file(row) if k.get("format") == "v4l2" else open_file(*a, **k),
    )
    assert command(f"{PREDICT} video0")[0] == 0
    assert len(results("video0")[0]) == 6
