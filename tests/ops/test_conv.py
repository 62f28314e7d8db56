from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from agrikern import layers, testing
from agrikern.ops import Source, conv_bn_act, pack_filter
from agrikern.ops.conv import cpu, reference
from agrikern.runtime import native
from tests.support import channels_last, error, kernels_run

sizes = st.tuples(st.integers(1, 21), st.integers(1, 21))
widths = st.sampled_from([1, 3, 7, 15, 16, 17, 33, 64, 70, 130])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def check(x, weight, **options):
    x, weight = x.requires_grad_(), weight.requires_grad_()
    y, expected = (
        conv_bn_act(x, weight, **options),
        F.conv2d(x.double(), weight.double(), **options),
    )
    upstream = torch.randn_like(y)
    grads = [torch.autograd.grad(out, (x, weight), upstream.to(out)) for out in (y, expected)]
    # Against the size of the terms, since a lone output may cancel to nearly nothing.
    assert (y - expected).norm() <= 1e-5 * F.conv2d(x**2, weight**2, **options).sum().sqrt() + 1e-5
    assert error(*([torch.cat([g.flatten() for g in pair])] for pair in grads)) < 1e-5


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    sizes,
    widths,
    widths,
    pairs(1, 4),
    pairs(1, 3),
    pairs(0, 4),
    pairs(1, 3),
    st.booleans(),
    st.sampled_from(native.levels()),
)
def test_any_geometry(
    size, in_channels, out_channels, kernel, stride, padding, dilation, weight_last, level
):
    assume(
        all(
            n + 2 * p > d * (k - 1)
            for n, p, d, k in zip(size, padding, dilation, kernel, strict=True)
        )
    )
    weight = torch.randn(out_channels, in_channels, *kernel)
    with native.use_level(level):
        x, weight = (
            torch.randn(2, in_channels, *size),
            channels_last(weight) if weight_last else weight,
        )
        check(x, weight, stride=stride, padding=padding, dilation=dilation)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.integers(1, 4),
    sizes,
    widths,
    widths,
    st.sampled_from([1, 2]),
    pairs(1, 3),
    st.sampled_from(native.levels()),
)
def test_winograd_on_any_shape(batch, size, in_channels, out_channels, stride, padding, level):
    with pytest.MonkeyPatch.context() as patch, native.use_level(level):
        patch.setattr(cpu, "prefers_winograd", lambda *_, **__: True)
        check(
            torch.randn(batch, in_channels, *size),
            torch.randn(out_channels, in_channels, 3, 3),
            stride=stride,
            padding=padding,
        )


@pytest.mark.usefixtures("level")
@pytest.mark.parametrize("stride", [1, 2])
def test_winograd_with_a_filter_too_wide_for_the_cache(stride):
    check(torch.randn(1, 700, 18, 22), torch.randn(40, 700, 3, 3), stride=stride, padding=1)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from([1, 3, 8, 17]),
    st.sampled_from([5, 16, 32, 40, 70]),
    pairs(1, 4),
    pairs(1, 3),
    pairs(0, 5),
    pairs(1, 2),
    st.booleans(),
    st.sampled_from(native.levels()),
)
def test_patches_of_a_wide_map_are_read_in_place(
    in_channels, out_channels, kernel, stride, padding, dilation, is_slice, level
):
    wider = channels_last(torch.full((2, in_channels + is_slice, 7, 47 * stride[1]), torch.nan))
    x = wider[:, :in_channels].normal_()
    weight = torch.randn(out_channels, in_channels, *kernel)
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    with pytest.MonkeyPatch.context() as patch, native.use_level(level):
        patch.setattr(cpu, "prefers_winograd", lambda *_, **__: False)
        assert error(conv_bn_act(x, weight, **options), F.conv2d(x, weight, **options)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_strided_1x1_conv_of_an_image_trains(dtype):
    """PyTorch's own gradient of this weight corrupts memory, given a channels-last input."""
    block = layers.Conv(3, 48, kernel_size=1, stride=2)
    testing.assert_parity(block, torch.randn(4, 3, 64, 64), dtype=dtype)


def test_packed_filter_is_right_at_every_level():
    x, weight = torch.randn(1, 9, 7, 7), torch.randn(21, 9, 3, 3)
    packed = pack_filter(weight)
    for level in native.levels():
        with native.use_level(level):
            assert error(conv_bn_act(x, packed), F.conv2d(x, weight)) < 1e-5


@pytest.mark.usefixtures("level")
@pytest.mark.parametrize("fine", [0, 1])
def test_upsampled_and_scaled_sources_over_many_blocks(fine):
    coarse, scale = torch.randn(3, 10, 33, 40), torch.tensor(-0.5)
    others = [torch.randn(3, 7, 66, 80)] * fine
    weight = torch.randn(19, 10 + 7 * fine, 1, 1)
    expected = F.conv2d(
        torch.cat([*others, scale * F.interpolate(coarse, scale_factor=2)], 1), weight
    )
    assert error(conv_bn_act([*others, Source(coarse, True, scale)], weight), expected) < 1e-6


@pytest.mark.usefixtures("level")
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [(3, 3), (7, 26), (25, 8), (50, 49)])
def test_winograd_with_dilation(monkeypatch, size, stride):
    monkeypatch.setattr(cpu, "prefers_winograd", lambda *_, **__: True)
    check(torch.randn(2, 17, *size), torch.randn(9, 17, 3, 3), stride=stride, padding=3, dilation=3)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    pairs(1, 45),
    widths,
    st.sampled_from([3, 5, 7]),
    st.sampled_from([1, 2]),
    st.sampled_from(native.levels()),
)
def test_depthwise_on_any_shape(size, channels, taps, stride, level):
    with native.use_level(level):
        check(
            torch.randn(2, channels, *size),
            torch.randn(channels, 1, taps, taps),
            stride=stride,
            padding=taps // 2,
            groups=channels,
        )


def check_bfloat16(draw):
    """Each output is the exact sum, rounded once. Sources are slices at odd and even offsets."""
    kernel, size = draw(st.sampled_from([1, 1, 2, 3])), draw(pairs(3, 12))
    sources = []
    for upsample in draw(st.lists(st.booleans(), min_size=1, max_size=3)) if kernel == 1 else [0]:
        channels = draw(st.sampled_from([2, 6, 16, 34, 70, 3]))
        before, after = draw(st.sampled_from([(0, 0), (2, 4), (1, 1), (0, 1)]))
        shape = (2, before + channels + after, *(n if upsample else 2 * n for n in size))
        x = channels_last(torch.full(shape, torch.nan, dtype=torch.bfloat16))
        sources.append(Source(x[:, before : before + channels].normal_(), bool(upsample)))
    joined = reference.join(sources).double()
    weight = torch.randn(draw(widths), joined.shape[1], kernel, kernel).bfloat16()
    options = {"stride": draw(st.integers(1, 2)), "padding": 1} if kernel > 1 else {}
    with kernels_run() as ran:
        y = conv_bn_act(sources, pack_filter(weight) if draw(st.booleans()) else weight, **options)
    expected = F.conv2d(joined, weight.double(), **options)
    assert ("conv" in ran) != native.library().has_amx
    torch.testing.assert_close(y.double(), expected, rtol=2**-8, atol=1e-3)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.data(), st.sampled_from(native.levels()))
def test_bfloat16(data, level):
    with native.use_level(level):
        check_bfloat16(data.draw)


@contextmanager
def conv_precision(name):
    """The user's setting for cuDNN's convs in fp32."""
    before = torch.backends.cudnn.conv.fp32_precision
    torch.backends.cudnn.conv.fp32_precision = name
    try:
        yield
    finally:
        torch.backends.cudnn.conv.fp32_precision = before


def check_tf32(device):
    """With TF32 on, a 1×1 conv and its gradients are exact products of operands rounded to nearest.

    Truncated operands would be off by 7e-4.
    """

    def rounded(x):
        mantissa, exponent = torch.frexp(x.detach().double())
        nearest = mantissa.sign() * (mantissa.abs() * 2**11 + 0.5).floor()
        return torch.ldexp(nearest, exponent - 11).requires_grad_()

    x, upstream = (channels_last(torch.randn(2, 24, 7, 9, device=device)) for _ in range(2))
    weight = torch.randn(24, 24, 1, 1, device=device)
    exact = rounded(x), rounded(weight)
    y = conv_bn_act(x.requires_grad_(), weight.requires_grad_())
    expected = F.conv2d(*exact)
    grads = torch.autograd.grad(y, (x, weight), upstream)
    expected_grads = torch.autograd.grad(expected, exact, rounded(upstream))
    assert error([y, *grads], [expected, *expected_grads]) < 1e-5

    with torch.no_grad():
        x.view(torch.int32)[0, 0, 0, 0] = 0x7FFFFFFF  # the NaN that a GPU makes
        assert conv_bn_act(x, weight)[0, :, 0, 0].isnan().all()
