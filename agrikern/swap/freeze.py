"""A snapshot of a model, for inference only."""

import copy
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from agrikern.layers.fusion import Refusal, Step, chain
from agrikern.layers.fusion.flow import is_observed
from agrikern.layers.fusion.leaves import Child
from agrikern.layers.fusion.wrapper import FLAG, can_fuse, run, step_filter
from agrikern.ops.dispatch import FLOATING, is_recording
from agrikern.swap.attach import accelerate, describe, is_torch_class, network_of
from agrikern.swap.graphs import Graphs, can_replay


class Frozen(nn.Module):
    """What `freeze` returns. It is bound to its device and dtype, and computes no gradients."""

    def __init__(self, model: nn.Module, step: Step | None) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self._step = step  # where the root is a torch.nn module, which carries no fused forward
        self._graphs = Graphs() if _is_wholly_known(step or Child(model)) else None
        for name in ("names", "stride", "nc"):
            if name in model.__dict__ or hasattr(type(model), name):
                setattr(self, name, getattr(model, name))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            if len(args) != 1 or kwargs or not can_fuse(x := args[0]):
                return self.model(*args, **kwargs)
            if (
                self._graphs
                and isinstance(x, Tensor)
                and can_replay(x)
                and not (is_recording() or step_filter.get())
            ):
                return self._graphs(self._run, x)
            return self._run(x)

    def _run(self, x: Any) -> Any:
        return (
            run(self._step, self.model, x, lambda: self.model(x)) if self._step else self.model(x)
        )

    def train(self, mode: bool = True) -> "Frozen":
        return _refuse("be trained", "use agrikern.accelerate on the original") if mode else self

    def _apply(self, fn: Any, recurse: bool = True) -> "Frozen":
        for tensor in (*self.parameters(), *self.buffers()):
            empty = tensor.new_empty(0)
            if (moved := fn(empty)).dtype != tensor.dtype or moved.device != tensor.device:
                _refuse("be cast or moved", "cast or move the original, then freeze it again")
        return self

    def _load_from_state_dict(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("load weights", "load them into the original, then freeze it again")

    def __getstate__(self) -> NoReturn:
        _refuse("be pickled or copied", "save the original, and freeze it after loading")


def _is_wholly_known(step: Step) -> bool:
    """A graph would skip a hook or a user's Python, and miss the caches that heads rebind."""
    for part in step.walk():
        if isinstance(part, Child):
            module = part.module
            if is_observed(module):
                return False
            if is_torch_class(type(module)) and not module._modules:
                continue
            inner = getattr(module, FLAG, None)
            if not (isinstance(inner, Step) and _is_wholly_known(inner)):
                return False
    return True


def _refuse(action: str, fix: str) -> NoReturn:
    raise RuntimeError(f"a frozen model cannot {action}: {fix}")


def freeze(model: nn.Module, dtype: torch.dtype | None = None) -> Frozen:
    """An independent copy for inference, in `dtype`: the fastest way to run a model.

    BN, RepConv's branches and the implicit layers are folded into the convs, and the weights are
    packed once. Later changes to `model` do not reach it.
    """
    model = network_of(model)
    if dtype is not None and dtype not in FLOATING:
        raise TypeError(f"dtype must be a floating-point torch.dtype, got {dtype!r}")
    if isinstance(model, Frozen):
        _refuse("be frozen again", "freeze the original")
    with torch.inference_mode(False), torch.no_grad():
        twin = accelerate(copy.deepcopy(model).eval().requires_grad_(False))

        def pinned(block: nn.Module, step: Step) -> Step:
            own = next(
                (p.dtype for p in block.parameters() if p.is_floating_point()), torch.float32
            )
            return step.frozen(dtype or own)

        # Fold before casting, so that a half-precision weight is rounded once.
        steps = {}
        for block in twin.modules():
            if getattr(block, FLAG, False):
                try:
                    steps[block] = pinned(block, describe(block))
                except Refusal:
                    steps[block] = False  # type: ignore[assignment]
        root = chain(twin)
        root_step = None if isinstance(root, Child) else pinned(twin, root)
        for block, step in steps.items():
            block.__dict__[FLAG] = step
        return Frozen(twin if dtype is None else twin.to(dtype), root_step)
