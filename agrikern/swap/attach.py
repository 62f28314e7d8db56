"""`accelerate` and `restore`."""

from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any, TypeVar

from torch import nn

from agrikern.program.guard import Guard
from agrikern.program.ir import Refusal
from agrikern.recognize.modules import (
    CACHE,
    FLAG,
    LOOP_METHODS,
    Method,
    has_layer_loop,
    is_sealed,
    is_torch_class,
    unwrapped,
)
from agrikern.recognize.proofs import likely_arities, recognize
from agrikern.recognize.purity import is_library
from agrikern.swap.hosts.ultralytics import is_facade, set_training_callback
from agrikern.swap.sequential import Sequential, switch_on_sequentials
from agrikern.swap.wrapper import wrap

M = TypeVar("M", bound=nn.Module)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def network_of(model: Any) -> nn.Module:
    check_model(model)
    return network_of(model.model) if is_facade(model) else model


def _methods(block: nn.Module) -> Iterator[tuple[type, str]]:
    """Its classes' own forwards. The hosts' `fuse()` switches an instance from one to another."""
    loops = [name for name in LOOP_METHODS if hasattr(block, name)] if has_layer_loop(block) else []
    is_sequential = isinstance(block, nn.Sequential) and not loops
    if is_sequential and unwrapped(type(block).forward) is nn.Sequential.forward:
        yield from [] if is_torch_class(type(block)) else [(type(block), "forward")]
        return
    for cls in type(block).__mro__:
        if is_torch_class(cls) or is_library(cls.__module__):
            continue
        for name, method in list(vars(cls).items()):
            is_entry = name == loops[0] if loops else "forward" in name
            if is_entry and isinstance(method, FunctionType):
                yield cls, name


def entry_method(block: nn.Module) -> Method:
    """The plain function that holds the block's computation. Raises Refusal if none does."""
    names = [name for _, name in _methods(block)]
    bound = getattr(block, names[0] if names and names[0] in LOOP_METHODS else "forward")
    wrappable = [unwrapped(getattr(cls, name)) for cls, name in _methods(block)]
    is_own = isinstance(bound, MethodType) and bound.__self__ is block
    if is_sealed(block) or not is_own or unwrapped(bound.__func__) not in wrappable:
        raise Refusal("its forward is PyTorch's own, or was replaced on the instance")
    return unwrapped(bound.__func__)


def _is_wanted(block: nn.Module) -> bool:
    """A block around convs is recognised at its first call. Any other must be a known one now."""
    try:
        method = entry_method(block)
    except Refusal:
        return False
    if any(isinstance(part, nn.Conv2d) for part in block.modules()):
        return True
    for arity in likely_arities(block):
        try:
            recognize(block, method, arity, Guard(block))
        except Refusal:
            continue
        return True
    return False


def _switch_on(block: nn.Module) -> None:
    for cls, name in _methods(block):
        wrap(cls, name)
    # A fused instance holds the method as it was when `fuse()` ran, which may be unwrapped.
    own = vars(block).get("forward")
    for cls, name in _methods(block) if isinstance(own, MethodType) else ():
        if unwrapped(getattr(cls, name)) is getattr(own, "__func__", None):
            vars(block)["forward"] = MethodType(getattr(cls, name), block)
    if vars(block).get(FLAG) is not True:
        vars(block)[FLAG] = True


def _accelerate_trainer(trainer: Any) -> None:
    accelerate(trainer.model)
    if trainer.ema:
        accelerate(trainer.ema.ema)


def accelerate(model: M) -> M:
    """Switches every block that is proven equal to a fused one over to it, in place.

    The model keeps its classes, parameters and state-dict keys, and trains and evaluates on its
    live weights. `explain` lists what was switched and what was left alone.
    """
    check_model(model)
    if is_facade(model):
        set_training_callback(model, _accelerate_trainer, wanted=True)
    for block in model.modules():
        if getattr(type(block), FLAG, False):  # one of our layers
            vars(block).pop(FLAG, None)
        elif not is_facade(block) and _is_wanted(block):
            _switch_on(block)
        elif not (is_facade(block) or is_sealed(block) or is_torch_class(type(block))):
            vars(block).setdefault(FLAG, True)  # for a parent's program to take it in
    if is_torch_class(type(model)):
        switch_on_sequentials(model)
    return model


def restore(model: M) -> M:
    """Switches every block back to its plain PyTorch forward, in place."""
    check_model(model)
    if is_facade(model):
        set_training_callback(model, _accelerate_trainer, wanted=False)
    for block in model.modules():
        vars(block).pop(CACHE, None)
        vars(block).pop(FLAG, None)
        if type(block) is Sequential:
            block.__class__ = nn.Sequential  # type: ignore[assignment]
        elif getattr(type(block), FLAG, False):
            vars(block)[FLAG] = False
    return model
