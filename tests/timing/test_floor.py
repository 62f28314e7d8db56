import pytest
import torch
from torch import nn

from agrikern import layers
from agrikern.parity.case import Call, Case
from agrikern.parity.runs import Setting
from agrikern.timing.bench import Options, measure
from agrikern.timing.contenders import Workload
from agrikern.timing.floor import least_cost

INFERENCE = Setting(mode="inference")


def flops(module, shape, setting=INFERENCE, is_model=False):
    return least_cost(Workload(module, [torch.randn(shape)], setting, is_model)).flops


@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "multiplies"),
    [(96, 1, 1, 1), (96, 3, 1, 36 / 16), (96, 3, 2, 81 / 16), (3, 3, 1, 9)],
)
def test_convs_count_as_the_cpu_computes_them(channels, kernel, stride, multiplies):
    conv = layers.Conv(channels, 96, kernel, stride)
    shape = (1, channels, 32 * stride, 32 * stride)
    per_multiply = 2 * 32 * 32 * channels * 96
    assert flops(conv, shape) == multiplies * per_multiply
    assert flops(conv, shape, Setting()) == 3 * multiplies * per_multiply
    assert flops(conv, shape, Setting(), is_model=True) == 2 * multiplies * per_multiply
    off_the_cpu = Setting(torch.device("meta"), mode="inference")
    assert flops(conv, shape, off_the_cpu) == kernel**2 * per_multiply


def test_upsampled_sources_count_at_their_own_size():
    def junction(self, x):
        return self.conv(torch.cat([2 * self.up(x[:, :, :4, :4]), x], 1))

    up = nn.Upsample(scale_factor=2)
    module = Call(junction, up=up, conv=nn.Conv2d(16, 5, 1))
    assert flops(module, (1, 8, 8, 8)) == 2 * 8 * 5 * (4 * 4 + 8 * 8)
    wide = nn.Sequential(up, nn.Conv2d(8, 5, 7, padding=3))
    assert flops(wide, (1, 8, 4, 4)) == pytest.approx(2 * 8 * 5 * 16 * 8 * 8)


@pytest.mark.parametrize(
    ("layer", "bound", "seconds"),
    [
        (lambda: layers.Conv(128, 128), "compute", 2 * 128 * 128 * 256 / 1e11),
        (layers.MP, "memory", 4 * 128 * (256 + 64) / 1e10),
    ],
)
def test_floor_is_the_slower_of_arithmetic_and_memory(layer, bound, seconds):
    result = measure(Case("layer/a", layer, [(1, 128, 16, 16)]), INFERENCE, Options(seconds=0))
    assert result.bound == bound
    assert result.floor_milliseconds == pytest.approx(1e3 * seconds)
