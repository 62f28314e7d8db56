"""A snapshot of a model, for inference only."""

from typing import Any, NoReturn

import torch
from torch import nn

from agrikern.ops.dispatch import FLOATING
from agrikern.program.guard import has_hooks
from agrikern.recognize.modules import FLAG, is_sealed, is_torch_class
from agrikern.runtime.copies import deep_copy
from agrikern.swap.attach import accelerate, network_of
from agrikern.swap.compiled import Snapshot
from agrikern.swap.hosts.ultralytics import drop_unread_branches, is_facade, with_network
from agrikern.swap.region import DECLINED, enter


class Frozen(nn.Module):
    """What `freeze` returns. It is bound to its device and dtype, and computes no gradients."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = False
        # The forward of a torch.nn class is never wrapped, so this one enters its program.
        self._enters = is_torch_class(type(model)) and not is_sealed(model)
        for name in ("names", "stride", "nc"):
            if name in model.__dict__ or hasattr(type(model), name):
                setattr(self, name, getattr(model, name))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        with torch.no_grad():
            if self._enters and len(args) == 1 and not kwargs and not has_hooks(model):
                result = enter(model, type(model).forward, args[0])
                if result is not DECLINED:
                    return result
            return model(*args, **kwargs)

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


class FrozenYOLO(Frozen):
    """What `freeze` returns for ultralytics' `YOLO`. A tensor goes through the network alone."""

    def __init__(self, model: nn.Module, facade: Any) -> None:
        """`facade` is None for a model that was cast, since ultralytics would cast it back."""
        super().__init__(model)
        vars(self)["_facade"] = facade  # no child, so that `modules()` lists one network

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], torch.Tensor):
            return super().forward(*args, **kwargs)
        return self.predict(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        return self._yolo().predict(*args, **kwargs)

    def val(self, *args: Any, **kwargs: Any) -> Any:
        return self._yolo().val(*args, **kwargs)

    def track(self, *args: Any, **kwargs: Any) -> Any:
        return self._yolo().track(*args, **kwargs)

    def train(self, mode: bool = True, **_: Any) -> Any:
        return super().train(mode)

    def _yolo(self) -> Any:
        if (facade := vars(self)["_facade"]) is None:
            _refuse(
                "predict, val or track in a dtype of its own",
                "freeze it without `dtype`, and ask ultralytics for half precision",
            )
        return facade


def _refuse(action: str, fix: str) -> NoReturn:
    raise RuntimeError(f"a frozen model cannot {action}: {fix}")


def freeze(model: nn.Module, dtype: torch.dtype | None = None) -> Frozen:
    """An independent copy for inference, in `dtype`: the fastest way to run a model.

    BN, RepConv's branches and the implicit layers are folded into the convs, and the weights are
    packed once. Later changes to `model` do not reach it.

    A dual head keeps only the branches that it decodes. ultralytics' `YOLO` keeps its `predict`,
    `val` and `track`.
    """
    network = network_of(model)
    if dtype is not None and dtype not in FLOATING:
        raise TypeError(f"dtype must be a floating-point torch.dtype, got {dtype!r}")
    if isinstance(network, Frozen):
        _refuse("be frozen again", "freeze the original")
    with torch.inference_mode(False), torch.no_grad():
        twin = _snapshot(network, dtype)
        drop_unread_branches(twin)
        if not is_facade(model):
            return Frozen(twin)
        if dtype not in (None, torch.float32):
            return FrozenYOLO(twin, facade=None)
        # Each of its jobs chooses a dual head's branches, and may fuse, move or cast the network.
        return FrozenYOLO(twin, with_network(model, _snapshot(network, dtype=None)))


def _snapshot(model: nn.Module, dtype: torch.dtype | None) -> nn.Module:
    twin = accelerate(deep_copy(model).eval().requires_grad_(False))
    snapshot = Snapshot()
    if dtype is not None:
        before = {name: tensor.data for name, tensor in _tensors(twin)}
        for name, tensor in _tensors(twin.to(dtype)):
            if tensor.dtype is not before[name].dtype:
                snapshot[id(tensor)] = (
                    tensor,
                    before[name] if tensor.is_meta else before[name].cpu(),
                )
    for block in twin.modules():
        if block is twin or getattr(block, FLAG, False):
            vars(block)[FLAG] = snapshot
    return twin


def _tensors(model: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]
