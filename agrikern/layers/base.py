"""The base of our layers. Each has one plain forward, which is recognised as anyone's is."""

from types import FunctionType
from typing import Any

from torch import nn

from agrikern.swap.wrapper import wrap


class Layer(nn.Module):
    """A module that is born accelerated."""

    _agrikern: Any = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if isinstance(vars(cls).get("forward"), FunctionType):
            wrap(cls, "forward")
