"""The base of our layers. Each has one plain forward, which is recognised as anyone's is."""

from types import FunctionType
from typing import Any

from torch import nn

from agrikern.swap.wrapper import wrap


class Layer(nn.Module):
    """A module that is born accelerated.

    A compiler cannot guard a program. So a class whose kernels are to stay in a compiled graph has
    `_with_ops(x)` beside its `forward`: the same through `agrikern.ops`, or None if it cannot be.
    """

    _agrikern: Any = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if isinstance(vars(cls).get("forward"), FunctionType):
            wrap(cls, "forward", with_ops=vars(cls).get("_with_ops"))
