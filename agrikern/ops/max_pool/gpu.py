# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl
from torch import Tensor

from agrikern.ops.triton_common import block_range, load_tile, map_args, store_tile
from agrikern.runtime.triton_launch import Tile, launch


# fmt: off
@triton.jit(do_not_specialize=["pixels", "height", "width"])
def max_pool_kernel(x, x_stride, grad, grad_stride, out, pixels, height, width, channels,
                    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    # `out` takes the maxima or, given `grad`, the gradient of x. `pixels` counts windows.
    p = block_range(0, BLOCK_P)
    c = block_range(1, BLOCK_C)
    mask = (p < pixels)[:, None] & (c < channels)[None, :]
    row = p // (width // 2)
    column = p % (width // 2)
    corner = (row // (height // 2) * height + row % (height // 2) * 2) * width + 2 * column
    best = load_tile(x, x_stride, corner, c, mask)
    winner = tl.zeros((BLOCK_P, BLOCK_C), tl.int32)
    for i in tl.static_range(1, 4):
        value = load_tile(x, x_stride, corner + i // 2 * width + i % 2, c, mask)
        wins = (value > best) | (value != value)  # the first of equals stays; a NaN always wins
        best = tl.where(wins, value, best)
        winner = tl.where(wins, i, winner)
    if grad is None:
        store_tile(out, channels, p, c, mask, best)
    else:
        g = load_tile(grad, grad_stride, p, c, mask)
        for i in tl.static_range(4):
            store_tile(out, channels, corner + i // 2 * width + i % 2, c, mask, tl.where(winner == i, g, 0.0))
# fmt: on


def _run(x: Tensor, grad: Tensor | None, out: Tensor) -> None:
    batch, channels, height, width = x.shape
    pixels = batch * (height // 2) * (width // 2)
    tile = Tile.filling((out if grad is None else grad).shape, 1024)
    arguments = *map_args(x), *map_args(grad), out, pixels, height, width, channels, *tile
    launch(max_pool_kernel, tile.grid(pixels, channels), x, *arguments)


def forward(x: Tensor, out: Tensor) -> None:
    _run(x, None, out)


def backward(grad: Tensor, x: Tensor, grad_x: Tensor) -> None:
    _run(x, grad, grad_x)
