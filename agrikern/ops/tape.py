"""Carries what an op's forward saved to its backward, across a compiled graph.

A compiler must know the shape of all that passes between the two, and only the kernels know those.
So the graph passes a token of one byte. The eager autograd graph lives as long as its memory does.
"""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from agrikern.runtime import internals

_tapes: "WeakKeyDictionary[UntypedStorage, Tape]" = WeakKeyDictionary()


def address(x: Tensor) -> int:
    """Equal for tensors that share memory."""
    return x.untyped_storage().data_ptr()


class Tape:
    """The autograd graph of one call."""

    def __init__(self, tensors: Sequence[Tensor], needs: Sequence[bool]) -> None:
        self.leaves = [
            x.detach().requires_grad_(need) for x, need in zip(tensors, needs, strict=True)
        ]

    def record(self, function: Callable[[Sequence[Tensor]], Tensor]) -> Tensor:
        """Gives the function's result, in memory that the caller may overwrite."""
        saved = set()

        def pack(x: Tensor) -> Tensor:
            saved.add(address(x))
            return x.detach()

        # These hooks also keep out those of a checkpoint around the compiled graph.
        with internals.above_autograd(), torch.enable_grad(), saved_tensors_hooks(pack, _same):
            y = function(self.leaves)
            self._edge = get_gradient_edge(y)
        return y.detach().clone() if address(y) in saved else y.detach()

    def gradients(self, grad: Tensor) -> Sequence[Tensor]:
        """Of the tensors that need one."""
        leaves = [x for x in self.leaves if x.requires_grad]
        with internals.above_autograd():
            return torch.autograd.grad([self._edge], leaves, [grad], materialize_grads=True)

    def keep_with(self, token: Tensor) -> None:
        _tapes[token.untyped_storage()] = self


def take_tape(token: Tensor, tensors: Sequence[Tensor], needs: Sequence[bool]) -> Tape | None:
    """The token's tape, once, if backward is given the very memory that forward read.

    A compiler that offloads or recomputes a tensor may have written another over the first.
    """
    tape = _tapes.pop(token.untyped_storage(), None)
    holds = tape is not None and all(
        (leaf.data_ptr(), leaf.stride(), leaf.requires_grad) == (x.data_ptr(), x.stride(), need)
        for leaf, x, need in zip(tape.leaves, tensors, needs, strict=True)
    )
    return tape if holds else None


def _same(x: Tensor) -> Tensor:
    return x
