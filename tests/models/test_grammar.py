import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from agrikern.models import Detector, ModelError, create
from agrikern.models.blocks import BLOCKS

YAML = """\
nc: 2
depth_multiple: 0.5
width_multiple: 0.3
anchors: [[10, 13, 16, 30]]
backbone:
  - [-1, 1, Conv, [64, 3, 2, None, 1, nn.LeakyReLU(0.2)]]  # YOLOv7's order
  - [-1, 1, Conv, [64, 3, 2, None, 1, 2, False]]  # YOLOv5's order
  - [-1, 5, C3, [100]]
  - [-1, 4, Bottleneck, [100]]
head:
  - [-1, 1, nn.Upsample, [None, 2, 'nearest']]
  - [[-1, 0], 1, Concat, [1]]
  - [[-1], 1, Detect, [nc, anchors]]
"""


@pytest.fixture
def build(tmp_path):
    def build(text, encoding="utf-8"):
        (path := tmp_path / "model.yaml").write_bytes(text.encode(encoding))
        return create(path)

    return build


def test_rows(build):
    layers = build(YAML).model
    assert layers[0].act.negative_slope == 0.2
    assert layers[1].conv.dilation == (2, 2)
    assert isinstance(layers[1].act, nn.Identity)
    assert layers[2].cv3.conv.out_channels == 32  # 100 · 0.3, rounded up to a multiple of 8
    assert len(layers[2].m) == 2  # 2.5 rounds to even
    assert len(layers[3]) == 2
    assert layers[6].stride.tolist() == [2]
    assert (layers[0].bn.eps, layers[0].bn.momentum) == (1e-3, 0.03)


def test_default_activation(build):
    layers = build(f"activation: nn.ReLU()\n{YAML}").model
    assert [type(m.act) for m in (layers[0], layers[1], layers[2].cv1)] == [
        nn.LeakyReLU,
        nn.Identity,
        nn.ReLU,
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(build, encoding):
    assert str(build(YAML.replace("\n", "\r\n"), encoding)) == str(build(YAML))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("nn.LeakyReLU(0.2)", "\"__import__('os').abort()\"", "row 0: cannot read"),
        ("nn.LeakyReLU(0.2)", "nn.LeakyReLU(exit())", "row 0: cannot read"),
        ("nn.LeakyReLU(0.2)", "relu", "row 0: activation must be"),
        ("nc: 2", "nc: !!python/object/apply:os.abort []", "not valid YAML"),
        ("nc: 2", "nc: two", "nc must be a positive int, got 'two'"),
        ("nc: 2\n", "", "the key nc is missing"),
        ("C3", "C4", "row 2: unknown module 'C4'"),
        ("[-1, 0]", "[-1, 5]", "row 5: from must name earlier rows"),
        ("[-1, 0]", "[-1, 1]", "row 5: Sizes of tensors must match"),
        ("[-1, 5, C3, [100]]", "[-1, C3, [100]]", "row 2: a row is"),
        ("[-1, 5, C3", "[-1, 5000, C3", "row 2: repeats must be"),
        ("C3, [100]", "C3, [wide]", "row 2: the first argument must be a channel count"),
        ("16, 30]", "16]", "row 6: anchors must have"),
        (YAML, "", "a model is a mapping"),
    ],
)
def test_fault_is_one_line_with_its_place(build, old, new, message):
    with pytest.raises(ModelError, match=rf"^\S*model\.yaml.*{message}") as caught:
        build(YAML.replace(old, new))
    assert "\n" not in str(caught.value)


BOMB = "a0: &a0 [1, 1]\n" + "".join(
    f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 10)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (YAML + BOMB, "200000 values"),
        (YAML + "me: &me [*me]", "nested 10 deep"),
        (YAML + "#" * (1 << 20), "bytes at most"),
        (YAML.replace("nc: 2", "nc: 9999999999"), "nc may be 50000 at most"),
        (YAML.replace("[[10, 13, 16, 30]]", "9999999999"), "count of anchors"),
        (YAML.replace("C3, [100]", "C3, [9999999999]"), "row 2: a row may have 16384 channels"),
        (
            YAML.replace("Conv, [64, 3, 2, None, 1, 2", "Conv, [64, 99999, 2, None, 1, 2"),
            "row 1: a model may have 1,000,000,000 parameters",
        ),
        (
            YAML.replace("  - [-1, 5, C3, [100]]\n", "  - [-1, 200, C3, [100]]\n" * 50),
            "add up to 4000",
        ),
        (
            YAML.replace("  - [-1, 5, C3, [100]]\n", "  - [-1, 1, C3, [100]]\n" * 2000),
            "1 to 2000 rows",
        ),
    ],
    ids=lambda value: value if len(value) < 60 else "",
)
def test_limits(build, text, message):
    with pytest.raises(ModelError, match=f"model.yaml.*{message}"):
        build(text)


ARGUMENTS = st.sampled_from(
    [0, 1, 2, 3, 16, 32, -1, 10**12, 0.5, math.nan, None, True, "x", [], [1, 2], "nc", "anchors"]
)


@pytest.mark.parametrize("module", BLOCKS)
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([-1, [-1], [-1, -1]]), st.lists(ARGUMENTS, max_size=5), st.booleans())
def test_any_arguments_build_or_get_one_line(module, sources, arguments, with_width):
    rows = [[-1, 1, "Conv", [32]], [sources, 1, module, [32] * with_width + arguments]]
    try:
        message = (
            None if Detector({"nc": 1, "anchors": [[3, 4]], "backbone": rows, "head": []}) else ""
        )
    except ModelError as error:
        message = str(error)
    assert message is None or re.fullmatch(r"model, row 1: .+", message)
