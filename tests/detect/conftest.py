import pytest
import torch

from agrikern.models import Detector, storage
from tests.orchard import write_dataset


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "discs", train=8, val=4)


@pytest.fixture
def red_finder(tmp_path):
    """A checkpoint that finds each red cell of 8×8 pixels, in photos of 64."""
    rows = [[-1, 1, "Conv", [8, 8, 8, 0]], [[0], 1, "Detect", ["nc", "anchors"]]]
    model = Detector({"nc": 2, "anchors": [[8, 8]], "backbone": rows, "head": []})
    stem = model.model[0].conv.weight.data.zero_()
    stem[0] = torch.tensor([1, -1, -1]).view(3, 1, 1) * 20 / 64
    head = model.model[1].m[0]
    head.weight.data.zero_()[4, 0] = 1
    head.bias.data.copy_(torch.tensor([0, 0, 0, 0, -12, 9, -9]))
    model.names = {0: "red", 1: "yellow"}
    model.image_size = 64
    storage.write(tmp_path / "red.safetensors", storage.Stored(model, None, {}))
    return tmp_path / "red.safetensors"
