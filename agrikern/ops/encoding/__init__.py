"""EVC's encoding as two matmuls, with no tensor of pixels × codewords × channels.

With X the pixels, D the codewords and s their scales:
    δ = ‖X‖² − 2·X·Dᵀ + ‖D‖²,   A = softmax(s ⊙ δ),   E = Aᵀ·X − diag(ΣA)·D.
The kernels do the work between the matmuls. All of it is in fp32, since δ overflows fp16.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.autograd import first_order, only_needed
from agrikern.ops.dispatch import Op
from agrikern.ops.encoding import reference
from agrikern.ops.layout import channels_last
from agrikern.ops.operation import Operation, Run
from agrikern.runtime.backend import without_autocast
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import (
    cast,
    check_floating,
    check_map,
    check_tensor,
    companion_dtypes,
    new_map,
    pixel_rows,
)

OP = Op("encoding")


def soft_encoding(x: Tensor, codewords: Tensor, scale: Tensor) -> Tensor:
    """[B, K, C]: Σ over pixels of softmaxₖ(scaleₖ · ‖x − codewordₖ‖²) · (x − codewordₖ).

    x is [B, C, H, W], `codewords` is [K, C] and `scale` is [K].
    """
    return SoftEncoding(x, codewords, scale).run()


@dataclass
class SoftEncoding(Operation):
    name = OP.name

    x: Tensor
    codewords: Tensor
    scale: Tensor

    def operands(self) -> tuple[Any, ...]:
        return self.x, self.codewords, self.scale

    def reference(self, *operands: Any) -> Tensor:
        return reference.soft_encoding(*operands)

    def check(self) -> None:
        x = self.x
        check_map("x", x)
        codes = check_floating("scale", self.scale).numel()
        dtypes = companion_dtypes(x.dtype)
        check_tensor("scale", self.scale, (codes,), x.device, dtypes)
        check_tensor("codewords", self.codewords, (codes, x.shape[1]), x.device, dtypes)

    def plan(self) -> Run | None:
        codes = len(self.scale)
        kernels = OP.kernels(self.x, codes, unless=None if codes else "empty input")
        if kernels is None:
            return None
        dtype = torch.promote_types(self.x.dtype, self.codewords.dtype)
        apply = direct_apply(_Encoding)

        def run(x: Tensor, codewords: Tensor, scale: Tensor) -> Tensor:
            encoded = apply(
                kernels, channels_last(x), codewords.float(), scale.float().contiguous()
            )
            return cast(encoded, dtype)

        return run

    def keeps_channels_last(self) -> bool:
        return True


def _widened(x: Tensor) -> Tensor:
    return channels_last(cast(x, torch.float32))


class _Encoding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: ModuleType, x: Tensor, codewords: Tensor, scale: Tensor
    ) -> Tensor:
        wide = _widened(x)
        with without_autocast(x):
            pixels = pixel_rows(wide)  # [B, N, C]
            distances = (pixels @ codewords.T).contiguous()  # [B, N, K]
            weights = kernels.assign(wide, codewords.square().sum(1), scale, distances)
            masses = weights.sum(1)[:, :, None]
            encoded = (weights.mT @ pixels).addcmul_(masses, codewords, value=-1)
        ctx.save_for_backward(x, codewords, scale, distances, weights, masses)
        ctx.kernels = kernels
        return encoded

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # With U the gradient of δ:  dX = A·G − 2·U·D + 2·X·ΣU,  dD = −Σ (G·ΣA + 2·Uᵀ·X − 2·D·ΣU).
        x, codewords, scale, distances, weights, masses = saved
        wide = _widened(x)
        with without_autocast(x):
            pixels = pixel_rows(wide)
            grad_x = new_map(wide)
            terms = (pixels @ grad.mT).contiguous()
            offsets = (grad * codewords).sum(2).contiguous()
            mixed = ctx.kernels.backward(wide, offsets, scale, distances, weights, terms, grad_x)
            pixel_rows(grad_x).baddbmm_(mixed, torch.cat((grad, -2 * codewords.expand_as(grad)), 1))
            of_distances = mixed[:, :, len(scale) :]
            pull = of_distances.mT @ pixels - of_distances.sum(1)[:, :, None] * codewords
            grad_codewords = -(grad * masses + 2 * pull).sum(0)
        return only_needed(ctx, (None, grad_x, grad_codewords, terms.sum((0, 1))))
