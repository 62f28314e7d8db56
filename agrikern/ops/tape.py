"""Carries what an op's forward saved to its backward, across a compiled graph.

A compiler must know the shape of all that passes between the two, and only the kernels know those.
So the graph passes a token of one byte. The eager autograd graph lives as long as its memory does.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import call
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from agrikern.runtime import internals
from agrikern.runtime.maps import storage_address

_tapes: "WeakKeyDictionary[UntypedStorage, Tape]" = WeakKeyDictionary()


class Tape:
    """The autograd graph of one call.

    It keeps no memory of the call's arguments or result, since Inductor writes other tensors over
    those. Its leaves are emptied after forward, and become backward's arguments.
    """

    def __init__(self, tensors: Sequence[Tensor], needs: Sequence[bool]) -> None:
        self._leaves = [
            x.detach().requires_grad_(need) for x, need in zip(tensors, needs, strict=True)
        ]
        self._forms = [(x.shape, x.stride()) for x in tensors]

    def record(self, function: Callable[[Sequence[Tensor]], Tensor]) -> Tensor:
        """Gives the function's result."""
        leaves = self._leaves
        borrowed = set(map(storage_address, leaves))
        owned = set()

        def pack(x: Tensor) -> Callable[[], Tensor]:
            if storage_address(x) not in borrowed:
                owned.add(storage_address(x))
                return x.detach().detach
            for leaf in leaves:
                if x is leaf or internals.base_of(x) is leaf:
                    offset = int(x.storage_offset() - leaf.storage_offset())
                    return partial(_view, leaf, x.shape, x.stride(), offset)
            return x.detach().clone().detach

        # These hooks also keep out those of a checkpoint around the compiled graph.
        with internals.above_autograd(), torch.enable_grad(), saved_tensors_hooks(pack, call):
            y = function(leaves)
            self._edge = get_gradient_edge(y)
        y = y.detach().clone() if storage_address(y) in owned else y.detach()
        for leaf in leaves:
            leaf.data = leaf.new_empty(0)
        return y

    def fits(self, tensors: Sequence[Tensor], needs: Sequence[bool]) -> bool:
        """Offloading may give a tensor back with other strides."""
        return list(needs) == [leaf.requires_grad for leaf in self._leaves] and all(
            size == 1 or stride == given
            for x, (shape, strides) in zip(tensors, self._forms, strict=True)
            for size, stride, given in zip(shape, strides, x.stride(), strict=True)
        )

    def gradients(self, grad: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Of the tensors that need one. A tape gives them once."""
        for leaf, x, form in zip(self._leaves, tensors, self._forms, strict=True):
            leaf.data = x.detach().as_strided(*form)
        needed = [leaf for leaf in self._leaves if leaf.requires_grad]
        with internals.above_autograd():
            return torch.autograd.grad([self._edge], needed, [grad], materialize_grads=True)

    def keep_with(self, token: Tensor) -> None:
        _tapes[token.untyped_storage()] = self


def take_tape(token: Tensor) -> Tape | None:
    """None for a copy of a token, and at a second backward pass."""
    return _tapes.pop(token.untyped_storage(), None)


def _view(leaf: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return leaf.detach().as_strided(shape, strides, leaf.storage_offset() + offset)
