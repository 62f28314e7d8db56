"""Users' own blocks as rows of a YAML."""

from typing import Any, Literal

from torch import nn

from agrikern.models.blocks import BLOCKS, Maker, conv_like, same_width, stage, verbatim
from agrikern.swap import accelerate

MAKERS = {"in_out": conv_like, "channels": same_width, "repeats": stage, "verbatim": verbatim}
REGISTERED: dict[str, Maker] = {}


def register(
    name: str,
    cls: type[nn.Module],
    takes: Literal["in_out", "channels", "repeats", "verbatim"] = "in_out",
) -> None:
    """Lets YAML rows, and so checkpoints, name `cls`. Its instances are accelerated.

    `takes` says what its constructor gets in front of the row's other arguments: the input's width
    and the scaled first argument; the input's width alone; those two and the repeats; or nothing.
    """
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"name must be an identifier, such as 'MyBlock', got {name!r}")
    if name in BLOCKS:
        raise ValueError(f"{name} is one of agrikern's blocks; register yours under another name")
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"cls must be a subclass of torch.nn.Module, got {cls!r}")
    if takes not in MAKERS:
        raise ValueError(f"takes must be one of {', '.join(MAKERS)}, got {takes!r}")

    def make(*arguments: Any) -> nn.Module:
        return accelerate(cls(*arguments))

    REGISTERED[name] = MAKERS[takes](make)


def maker_of(name: str) -> Maker:
    known = BLOCKS | REGISTERED
    if name not in known:
        raise ValueError(
            f"unknown module {name!r}. For a block of your own, call agrikern.models.register "
            f"first, or name the module that does in --import. Known are {', '.join(known)}"
        )
    return known[name]
