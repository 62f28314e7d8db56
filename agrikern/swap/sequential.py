"""Gives a bare `nn.Sequential` a forward that can be wrapped, since no torch class is patched."""

import copy
import copyreg
from typing import Any

from torch import nn

from agrikern.recognize.modules import FLAG


class Sequential(nn.Sequential):
    """The class of an accelerated `nn.Sequential`. A checkpoint names PyTorch's."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return copyreg._reconstructor, (nn.Sequential, object, None), self.__getstate__()  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sequential":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin


def switch_on_sequentials(block: nn.Module, flag: Any = True) -> None:
    """For a block whose own code calls its children: the outermost Sequentials with convs."""
    if type(block) is nn.Sequential:
        if any(isinstance(part, nn.Conv2d) for part in block.modules()):
            block.__class__ = Sequential
            vars(block).setdefault(FLAG, flag)
    elif not isinstance(block, Sequential):
        for child in block.children():
            if type(child) in (nn.Sequential, nn.ModuleList, nn.ModuleDict):
                switch_on_sequentials(child, flag)
