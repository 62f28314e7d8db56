import pytest
import torch

from agrikern.detect.recipe import Settings
from agrikern.detect.start import starting_model
from agrikern.models import Detector, create, storage
from agrikern.models.catalog import CONFIGS
from agrikern.models.grammar import read_yaml
from agrikern.models.transfer import transfer
from agrikern.models.unfolding import calibrate
from tests.models.pickling import save_as_host
from tests.support import error, randomized


def narrow(name, width=0.125, num_classes=2):
    config = read_yaml(CONFIGS / f"{name}.yaml")
    return Detector(config | {"width_multiple": width, "depth_multiple": 0.33, "nc": num_classes})


def of_rows(*rows, levels=(-1,), head="Detect"):
    last = [list(levels), 1, head, ["nc", "anchors"]]
    anchors = [[4, 6]] * len(levels)
    return Detector({"nc": 2, "anchors": anchors, "backbone": list(rows), "head": [last]})


def conv(*arguments, module="Conv", source=-1):
    return [source, 1, module, list(arguments)]


def same(module, other):
    theirs = other.state_dict()
    return all(torch.equal(x, theirs[name]) for name, x in module.state_dict().items())


def test_flower_gets_the_head_behind_its_inserted_row():
    source, model = randomized(narrow("yolov5")), narrow("yolov5s-flower")
    taken = transfer(source, model)
    assert same(model.model[25].m, source.model[24].m)
    assert all(same(model.model[i], source.model[i]) for i in range(24) if i != 8)
    assert (taken.random_rows, taken.partial_rows) == (["24 CrissCrossAttention"], ["8 C3HB"])


def test_obstacle_gets_its_neck_and_no_norm_without_its_conv():
    source, model = randomized(narrow("yolov5")), narrow("yolov5s-obstacle")
    taken = transfer(source, model)
    for row in (14, 18, 21, 24):
        assert same(model.model[row].cv3, source.model[row - 1].cv3)
    assert "11 GhostConv" in taken.random_rows
    assert model.model[21].cv1.bn.weight.eq(1).all()  # its conv has a third input


@pytest.mark.parametrize("place", [1, 2, 3])
def test_row_inserted_or_removed_among_rows_of_one_shape(place):
    rows = [conv(16, 3, 2), conv(16, 3), conv(16, 3, module="CNAM"), conv(16, 3, 2)]
    short = randomized(of_rows(*rows))
    long = of_rows(*rows[:place], conv(16, 3, 1, None, 1, False), *rows[place:])
    assert transfer(short, long).random_rows == [f"{place} Conv"]
    again = of_rows(*rows)
    assert transfer(long, again).share == 1
    assert same(again, short)


def test_added_level_and_added_repeats():
    source = randomized(of_rows(*[conv(16, 3, 2)] * 3, levels=(1, 2)))
    model = of_rows(*[conv(16, 3, 2)] * 2, [-1, 2, "Conv", [16, 3, 2]], levels=(0, 1, 2))
    transfer(source, model)
    assert same(model.model[2][0], source.model[2])
    assert same(model.model[-1].m[1], source.model[-1].m[0])
    assert not any(same(model.model[-1].m[0], level) for level in source.model[-1].m)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("heads", [("IDetect", "Detect"), ("Detect", "IDetect"), ("IDetect",) * 2])
def test_function_survives_folding_sac_and_another_head(fused, heads):
    def build(module, head):
        rows = conv(16, 3, 2), conv(16, 3, 2, module=module), conv(16, 3, module="RepConv")
        return of_rows(*rows, head=head).eval()

    source = randomized(build("Conv", heads[0]))
    model = build("SAConv2d", heads[1])
    images = torch.rand(4, 3, 32, 32)
    _, expected = source(images)
    taken = transfer(source.fuse() if fused else source, model)
    assert len(taken.restored_norms) == 5 * fused
    calibrate(model, taken.restored_norms, images)
    assert error(model(images)[1], expected) < 1e-4
    plain = build("Conv", heads[1])
    transfer(model, plain)
    assert error(plain(images)[1], expected) < 1e-4
    if fused:
        assert error(model.train()(images), expected) < 1e-4


def test_start_reports_and_needs_none_of_a_forks_settings(tmp_path):
    source = create("yolov5s", 3)
    source.model[0].unknown_setting = 2
    weights = save_as_host(source, tmp_path / "fork.pt")
    said = []
    settings = Settings("yolov5s-flower", "", str(weights))
    model = starting_model(settings, ["a", "b", "c"], said.append).model
    new = [*model.model[8].m.parameters(), *model.model[24].parameters()]
    share = 1 - sum(p.numel() for p in new) / sum(p.numel() for p in model.parameters())
    assert said == [
        f"took {share:.1%} of the parameters from {weights}",
        "rows left random: 24 CrissCrossAttention",
        "rows left partly random: 8 C3HB",
    ]


@pytest.mark.parametrize(
    ("source", "model"),
    [("yolov5n", "yolov5s"), ("yolov7-tiny", "yolov5s"), ("yolov7-tiny", "yolov7")],
)
def test_unrelated_weights_are_refused(tmp_path, source, model):
    weights = tmp_path / "other.safetensors"
    storage.write(weights, storage.Stored(create(source), None, {}))
    with pytest.raises(ValueError, match=rf"other\.safetensors: only .* fit {model},"):
        starting_model(Settings(model, "", str(weights)), ["a"], print)


def test_head_with_a_fixed_number_of_classes_is_refused(tmp_path):
    (tmp_path / "fixed.yaml").write_text(
        "{nc: 5, anchors: [[4, 6]], backbone: [[-1, 1, Conv, [8, 3, 2]]],"
        " head: [[[0], 1, Detect, [5, anchors]]]}"
    )
    with pytest.raises(ValueError, match="fixes 5 classes, and the data has 1"):
        starting_model(Settings(str(tmp_path / "fixed.yaml"), ""), ["a"], print)
