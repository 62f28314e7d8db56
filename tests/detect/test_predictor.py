import numpy as np
import pytest
import torch
from PIL import Image

import agrikern
from tests.orchard import red_square
from tests.support import run_python

FRAME = red_square(left=48, top=16)
BOX = [[48, 16, 64, 32]]


def read_only(array):
    return np.frombuffer(array.tobytes(), np.uint8).reshape(array.shape)


FORMS = {
    "array": (FRAME, "rgb"),
    "bgr": (FRAME[..., ::-1].copy(), "bgr"),
    "bgr view": (FRAME[..., ::-1], "bgr"),
    "rgb view": (FRAME[..., ::-1].copy()[..., ::-1], "rgb"),
    "upside-down view": (FRAME[::-1].copy()[::-1], "rgb"),
    "bgra": (np.dstack((FRAME[..., ::-1], np.full(FRAME.shape[:2], 255, np.uint8))), "bgr"),
    "read-only": (read_only(FRAME), "rgb"),
    "planes": (torch.from_numpy(FRAME).permute(2, 0, 1).contiguous(), "rgb"),
    "pil": (Image.fromarray(FRAME), "bgr"),
    "palette": (Image.fromarray(FRAME).convert("P"), "rgb"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.filterwarnings("error::UserWarning")
def test_every_form_gives_the_box_in_the_frames_pixels(form, red_finder):
    frame, order = FORMS[form]
    found = agrikern.Predictor(red_finder, channel_order=order)(frame)
    assert (found.boxes.tolist(), found.counts, found.size) == (BOX, {"red": 1}, (128, 96))


def test_batches_keep_their_order_and_each_frames_own_boxes(red_finder, tmp_path):
    Image.fromarray(FRAME).save(tmp_path / "a.png")
    tall = red_square(left=32, top=192, side=32, size=(256, 64))
    predictor = agrikern.Predictor(red_finder, batch_size=3)
    found = predictor([FRAME, tall, tmp_path / "a.png", FRAME[..., 0], str(tmp_path / "a.png")])
    assert [one.boxes.tolist() for one in found] == [BOX, [[32, 192, 64, 224]], BOX, [], BOX]
    assert [len(one) for one in predictor(np.stack([FRAME, 0 * FRAME]))] == [1, 0]
    assert predictor([]) == []


def test_tiles_find_what_scaling_loses(red_finder):
    frame = red_square(left=200, top=72, side=8, size=(128, 256))
    assert not agrikern.Predictor(red_finder)(frame)
    found = agrikern.Predictor(red_finder, tile=64, overlap=0.5)(frame)
    assert found.boxes.tolist() == [[200, 72, 208, 80]]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME / 255, "must be uint8"),
        (FRAME.transpose(2, 0, 1), r"\[H, W, 3\]"),
        (torch.from_numpy(FRAME), r"\[3, H, W\]"),
        (FRAME[:0], r"\(0, 128, 3\)"),
        (Image.new("I;16", (8, 8)), "8 bits"),
        (None, "got NoneType"),
    ],
)
def test_other_frames_are_refused(frame, message, red_finder):
    with pytest.raises((ValueError, TypeError), match=message):
        agrikern.Predictor(red_finder)(frame)


@pytest.mark.parametrize("option", [{"channel_order": "BGR"}, {"batch_size": 0}, {"iou": 45}])
def test_wrong_options_are_refused(option, red_finder):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        agrikern.Predictor(red_finder, **option)


WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["PIL", "matplotlib", "av", "onnx", "onnxruntime", "torchvision"]))
import numpy, agrikern, agrikern.cli.app
print(agrikern.Predictor(sys.argv[1])(numpy.full((8, 64, 3), (255, 0, 0), "uint8")).counts)
"""


def test_arrays_need_no_extra(red_finder):
    assert run_python("-c", WITHOUT_EXTRAS, red_finder).strip() == "{'red': 8}"
