import pytest
import torch

from agrikern.models import letterbox, nms, non_max_suppression
from agrikern.models.nms import box_iou


def one_at_a_time(rows, confidence, iou, agnostic, multi_label):
    found = []
    for x, y, w, h, objectness, *classes in rows.tolist():
        labels = range(len(classes)) if multi_label else [classes.index(max(classes))]
        found += [
            [x - w / 2, y - h / 2, x + w / 2, y + h / 2, objectness * classes[c], c] for c in labels
        ]
    found = torch.tensor(
        sorted((box for box in found if box[4] > confidence), key=lambda box: -box[4])
    )
    kept = []
    while len(found):
        kept.append(found[0])
        clash = (box_iou(found[:1, :4], found[1:, :4])[0] > iou) & (
            (found[1:, 5] == found[0, 5]) | agnostic
        )
        found = found[1:][~clash]
    return torch.stack(kept)


@pytest.fixture(params=["torchvision", "own"])
def _either_kernel(request, monkeypatch):
    if request.param == "own":
        monkeypatch.setattr(nms, "_torchvision_nms", lambda: None)
    else:
        pytest.importorskip("torchvision")
        assert nms._torchvision_nms()


@pytest.mark.usefixtures("_either_kernel")
@pytest.mark.parametrize("agnostic", [False, True])
@pytest.mark.parametrize("multi_label", [False, True])
def test_equals_greedy_suppression(agnostic, multi_label):
    rows = torch.rand(2, 1500, 8) * torch.tensor([200, 200, 60, 60, 1, 1, 1, 1])
    results = non_max_suppression(
        rows, 0.1, 0.4, None, agnostic, multi_label, max_detections=10_000
    )
    for result, image in zip(results, rows, strict=True):
        torch.testing.assert_close(result, one_at_a_time(image, 0.1, 0.4, agnostic, multi_label))


@pytest.mark.usefixtures("_either_kernel")
def test_equal_iou_survives_and_options_apply():
    rows = torch.tensor(
        [[[2, 1, 4, 2, 1, 0.9, 0], [1, 1, 2, 2, 1, 0.8, 0], [1, 1, 2, 2, 1, 0, 0.7]]]
    )

    def scores(**options):
        return non_max_suppression(rows, **options)[0][:, 4].tolist()

    assert scores(iou=0.5) == pytest.approx([0.9, 0.8, 0.7])
    assert scores(iou=0.49) == pytest.approx([0.9, 0.7])
    assert scores(classes=[1]) == pytest.approx([0.7])
    assert scores(max_detections=1) == pytest.approx([0.9])
    assert non_max_suppression(rows, confidence=0.95)[0].shape == (0, 6)


def test_training_output_is_refused():
    with pytest.raises(ValueError, match=r"prediction must be .* from eval mode"):
        non_max_suppression([torch.rand(1, 3, 4, 4, 7)])


@pytest.mark.parametrize(
    ("stride", "shape", "top"), [(32, (3, 128, 320), 10), (None, (3, 320, 320), 106)]
)
def test_letterbox_and_back(stride, shape, top):
    image, placement = letterbox(torch.full((3, 200, 600), 255, dtype=torch.uint8), 320, stride)
    assert image.shape == shape
    assert image[0, top - 1 : top + 1, 0].tolist() == pytest.approx([114 / 255, 1])
    boxes = placement.to_photo(torch.tensor([[-5.0, top + 16, 160, 999, 0.5]]))
    assert boxes[0].tolist() == pytest.approx([0, 30, 300, 200, 0.5])


@pytest.mark.parametrize("interleaved", [False, True])
def test_letterbox_is_within_one_level_of_resizing_in_floats(interleaved):
    photo = torch.randint(256, (300, 500, 3)).byte().permute(2, 0, 1)
    image, _ = letterbox(photo if interleaved else photo.contiguous(), 160)
    exact = torch.nn.functional.interpolate(photo[None].float(), (96, 160), mode="bilinear")[0]
    assert (255 * image - exact).abs().max() < 1.01


@pytest.mark.parametrize("shape", [(480, 640, 3), (480, 640, 1), (20, 30, 4), (64, 48, 10)])
def test_letterbox_refuses_channels_last(shape):
    photo = torch.zeros(shape, dtype=torch.uint8)
    with pytest.raises(ValueError, match=r"photo\.permute\(2, 0, 1\)"):
        letterbox(photo)
    assert len(letterbox(photo.permute(2, 0, 1), 64)[0]) == shape[2]


def end_to_end(*classes):
    return torch.tensor([[[10, 10, 50, 50, 0.9, label] for label in classes]])


@pytest.mark.parametrize(
    ("prediction", "sign"),
    [
        (
            torch.cat((torch.full((1, 4, 84), 240.0), torch.zeros(1, 80, 84)), 1),
            "objectness of 240",
        ),
        (end_to_end(0, 0), "class numbers"),
        (end_to_end(7), "class probability of 7"),
        ((end_to_end(1), {"one2one": []}), "another kind of head"),
        (torch.tensor([[[9, 9, 4, 4, -3.0, 0.5]]]), "objectness of -3"),
        (torch.tensor([[[9, 9, 4, 4, 0.9, 0.5, -0.7, 0.2]]]), "class probability of -0.7"),
    ],
    ids=["anchor-free", "end-to-end", "class 7", "with a dict", "logits", "mask coefficients"],
)
def test_other_formats_are_refused(prediction, sign):
    with pytest.raises(ValueError, match=f"prediction must hold .* {sign}"):
        non_max_suppression(prediction)


def test_saturated_and_unsettled_rows_pass():
    rows = torch.tensor([[[9, 9, 4, 4, 1, 1], [0, 0, 0, 0, 0, 0], [9, 9, 4, 4, torch.nan, 1]]])
    assert non_max_suppression(rows)[0].tolist() == [[7, 7, 11, 11, 1, 0]]
