import pytest

from agrikern.models import ModelError, create
from agrikern.models.ablations import CHANGES
from agrikern.models.catalog import is_checkpoint, is_name


def layout(model):
    return repr(model), [row.f for row in model.model], model.yaml.get("box_loss")


@pytest.mark.parametrize(
    ("changed", "study"),
    [
        ("yolov5s+bifpn+cbam+ghost", "yolov5s-obstacle"),
        ("yolov5s+bot+simsppf+siou", "yolov5s-leaf"),
        ("yolov5s+c3hb+cca", "yolov5s-flower"),
        ("yolov7+nam+sac+evc", "yolov7-wheat"),
    ],
)
def test_all_of_a_studys_changes_give_its_detector(changed, study):
    assert layout(create(changed, 2)) == layout(create(study, 2))


@pytest.mark.parametrize("change", CHANGES["yolov5"])
def test_each_change_builds_alone(change):
    assert layout(create(f"yolov5n+{change}")) != layout(create("yolov5n"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("yolov5s+sac", "changes are ghost, .* got 'sac'"),
        ("yolov5s+bot+c3hb", "choose one"),
        ("yolov5s-leaf+cbam", "not to yolov5s-leaf"),
    ],
)
def test_wrong_changes_are_refused(name, message):
    with pytest.raises(ModelError, match=message):
        create(name)


def test_files_may_be_named_after_their_changes():
    assert not is_name("yolov5s+ghost.yaml")
    assert is_checkpoint("yolov5s+ghost.pt")
