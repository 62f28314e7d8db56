"""`accelerate` and `restore`.

The forward methods of a block's class are wrapped, and an instance opts in with a plain flag. That
survives the hosts' `fuse()`, deep copies and pickling.
"""

from functools import partial
from types import FunctionType, MethodType
from typing import Any, TypeVar

from torch import nn

from agrikern.layers.fusion import Layer, Refusal, Step, fused
from agrikern.layers.fusion.leaves import Child
from agrikern.layers.fusion.wrapper import FLAG, binder_of
from agrikern.swap import recognize
from agrikern.swap.matchers import loop

M = TypeVar("M", bound=nn.Module)


def is_torch_class(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "torch"


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def entry_method(block: nn.Module) -> Any:
    """The bound method that holds the block's computation."""
    names = [name for name in loop.METHODS if hasattr(block, name)] if loop.layers_of(block) else []
    return getattr(block, names[0] if names else "forward")


def describe(block: nn.Module) -> Step:
    """The block's fused forward, whether or not it is switched on. Raises Refusal for none."""
    if (function := _class_method(block, entry_method(block))) is None:
        raise Refusal("its forward is PyTorch's own, or was replaced on the instance")
    step = (binder_of(function) or partial(recognize.bind, method=function))(block)
    if not any(
        part.kind or (isinstance(part, Child) and getattr(part.module, FLAG, False))
        for part in step.walk()
        if part.kind != "chain"
    ):
        raise Refusal("none of its parts has a kernel")
    return step


def _methods(cls: type) -> dict[str, FunctionType]:
    """A class's own forwards. The hosts' `fuse()` switches an instance from one to another."""
    if is_torch_class(cls):
        return {}
    return {
        name: method
        for name, method in vars(cls).items()
        if isinstance(method, FunctionType) and ("forward" in name or name in loop.METHODS)
    }


def _class_method(block: nn.Module, bound: Any) -> FunctionType | None:
    """What the block's class now holds for a method that is bound to the block."""
    if not isinstance(bound, MethodType) or bound.__self__ is not block:
        return None
    methods = (method for cls in type(block).__mro__ for method in _methods(cls).values())
    return next(
        (m for m in methods if bound.__func__ in (m, binder_of(m) and vars(m)["plain"])), None
    )


def _wrap(block: nn.Module) -> None:
    current = entry_method(block).__name__
    for cls in type(block).__mro__:
        for name, method in _methods(cls).items():
            if binder_of(method) is None and (name == current or not loop.layers_of(block)):
                if not hasattr(cls, FLAG):
                    setattr(cls, FLAG, False)
                setattr(cls, name, fused(partial(recognize.bind, method=method))(method))
    # A fused instance holds the method as it was when `fuse()` ran, which may be unwrapped.
    if wrapped := _class_method(block, block.__dict__.get("forward")):
        block.__dict__["forward"] = MethodType(wrapped, block)


def is_facade(model: nn.Module) -> bool:
    """Whether it is ultralytics' `YOLO`, which holds the network and drives training."""
    return {"callbacks", "predictor", "trainer"} <= vars(model).keys()


def network_of(model: Any) -> nn.Module:
    check_model(model)
    return network_of(model.model) if is_facade(model) else model


def _accelerate_trainer(trainer: Any) -> None:
    """The trainer builds its own model. Its DDP workers get this callback too, by its name."""
    accelerate(trainer.model)
    if trainer.ema:
        accelerate(trainer.ema.ema)


def _set_training_callback(facade: Any, wanted: bool) -> None:
    event = "on_pretrain_routine_end"
    others = [
        callback for callback in facade.callbacks[event] if callback is not _accelerate_trainer
    ]
    facade.callbacks[event] = others + [_accelerate_trainer] * wanted
    facade.predictor = None  # it holds a copy of the network as it was


def accelerate(model: M) -> M:
    """Switches every block that is proven equal to a fused one over to it, in place.

    The model keeps its classes, parameters and state-dict keys, and trains and evaluates on its
    live weights. `explain` lists what was switched and what was left alone.
    """
    check_model(model)
    if is_facade(model):
        _set_training_callback(model, wanted=True)
    for block in reversed(list(model.modules())):  # children first
        if isinstance(block, Layer):
            block.__dict__.pop(FLAG, None)
            if binder_of(block.forward):
                continue
        try:
            describe(block)
        except Refusal:
            continue
        _wrap(block)
        block.__dict__[FLAG] = True
    return model


def restore(model: M) -> M:
    """Switches every block back to its plain PyTorch forward, in place."""
    check_model(model)
    if is_facade(model):
        _set_training_callback(model, wanted=False)
    for block in model.modules():
        if isinstance(block, Layer):
            block.__dict__[FLAG] = False
        else:
            block.__dict__.pop(FLAG, None)
    return model
