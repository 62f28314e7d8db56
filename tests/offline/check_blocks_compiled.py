"""The machine code of CBAM, BiFPN, criss-cross and SAC, at narrow widths and on long lines."""

from functools import partial

import pytest
import torch

from agrikern import layers
from agrikern.ops.atrous import cases as atrous
from agrikern.ops.bifpn import cases as bifpn
from agrikern.ops.criss_cross import cases as criss_cross
from agrikern.ops.gates import cases as gates
from agrikern.parity.case import Case
from tests.offline.check_compiled import (
    compiled_launches,
    compiled_programs,
    spilled_bytes,
    tile_access_bytes,
)

# Each block at a width, and its kernels that read maps.
BLOCKS = {
    "cbam": (
        lambda shape: gates.case("", shape, hidden=4),
        "pool planes apply logit_gradient gate_gradient input_gradient",
    ),
    "bifpn": (lambda shape: bifpn.case("", [shape] * 2, "relu", "silu"), "forward backward"),
    "criss-cross": (
        lambda shape: Case("", partial(layers.CrissCrossAttention, shape[1]), [shape]),
        "forward delta backward",
    ),
    "sac": (
        lambda shape: atrous.case("", shape, shape[1], stride=2, norm=False),
        "sums context blend offset blend_backward join_gradients",
    ),
}


@pytest.mark.parametrize("channels", [8, 24, 40])
@pytest.mark.parametrize("block", BLOCKS)
def test_narrow_maps_move_16_bytes_at_a_time(block, channels, monkeypatch):
    make, names = BLOCKS[block]
    case = make((16, channels, 128, 128))
    widths = {f"{name}_kernel": set() for name in names.split()}
    for name, stages in compiled_programs(case, torch.float16, monkeypatch):
        if name in widths:
            widths[name].update(tile_access_bytes(stages["ttgir"]))
    assert widths == {name: {16} for name in widths}


@pytest.mark.parametrize(("architecture", "shared_bytes"), [(86, 99 * 1024), (90, 227 * 1024)])
@pytest.mark.parametrize(("side", "depth"), [(64, 64), (128, 32), (160, 32), (80, 128)])
def test_each_tile_of_criss_cross_fits_the_card(
    side, depth, architecture, shared_bytes, monkeypatch, tmp_path
):
    case = criss_cross.case("", (2, 8 * depth, side, side), depth)
    launches = compiled_launches(case, architecture, torch.float16, monkeypatch, shared_bytes)
    assert "backward_kernel" in {name for name, _, _ in launches}
    for name, code, shared in launches:
        assert shared <= shared_bytes, name
        assert spilled_bytes(code, tmp_path / "kernel.cubin") == 0, name
