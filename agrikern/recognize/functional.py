"""The nodes of a traced function: a fused op where one stands for it, or else the function."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.utils import _pair

from agrikern.ops.activation import Activation
from agrikern.ops.conv import Conv
from agrikern.ops.conv.arguments import Filter, Geometry, Source
from agrikern.ops.max_pool import MaxPool
from agrikern.ops.norm import Norm
from agrikern.ops.norm_act import NormAct
from agrikern.ops.pyramid import PyramidPool
from agrikern.program.ir import Refusal, Value, leaves
from agrikern.program.nodes import Concat, Opaque
from agrikern.program.traced import Template, Traced, View
from agrikern.recognize import functions
from agrikern.recognize.functions import Function
from agrikern.recognize.scope import Scope
from agrikern.recognize.trace import unpack


def _activation(kind: str, input: Any) -> NormAct:
    return NormAct(input, activation=Activation(kind))


def _leaky_relu(input: Any, negative_slope: float = 0.01) -> NormAct:
    return NormAct(input, activation=Activation("leaky_relu", float(negative_slope)))


def _gelu(input: Any, approximate: str = "none") -> NormAct | None:
    return _activation("gelu", input) if approximate == "none" else None


def _hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0) -> NormAct | None:
    return _activation("relu6", input) if (min_val, max_val) == (0, 6) else None


def _conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Conv | None:
    if not _are_weights(weight, bias):
        return None
    return Conv(
        [Source(input)], Filter(weight), bias, Geometry.of(stride, padding, dilation, groups)
    )


def _interpolate(
    input: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **options: Any
) -> Concat | None:
    doubles = size is None and tuple(_pair(scale_factor)) == (2, 2) and mode == "nearest"
    is_plain = options.get("align_corners") is None and not options.get("antialias")
    return Concat([Source(input, upsample=True)]) if doubles and is_plain else None


def _max_pool(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    **options: bool,
) -> MaxPool | PyramidPool | None:
    window = [tuple(_pair(x)) for x in (kernel_size, stride or kernel_size, padding, dilation)]
    size = window[0][0]
    if any(options.values()):
        return None
    if window == [(2, 2), (2, 2), (0, 0), (1, 1)]:
        return MaxPool(input)
    is_same_size = size % 2 and window == [(size, size), (1, 1), (size // 2, size // 2), (1, 1)]
    return PyramidPool(input, (int(size),)) if is_same_size else None


# Each gives the op, or None or an error for arguments that no kernel takes.
_FUSED: dict[Function, Callable[..., Any]] = {
    **{
        getattr(F, kind): partial(_activation, kind)
        for kind in ("silu", "relu", "relu6", "hardswish", "hardsigmoid", "mish")
    },
    torch.relu: partial(_activation, "relu"),
    Tensor.relu: partial(_activation, "relu"),
    F.leaky_relu: _leaky_relu,
    F.gelu: _gelu,
    F.hardtanh: _hardtanh,
    F.conv2d: _conv2d,
    F.interpolate: _interpolate,
    F.max_pool2d: _max_pool,
}


def _are_weights(*values: Any) -> bool:
    return all(x is None or (type(x) is Value and x.is_weight) for x in values)


def _op(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    traced = (View if function in (*functions.VIEWS, unpack) else Traced).of(
        function, *args, **kwargs
    )
    if function in _FUSED and traced.arguments:
        first, *others = traced.arguments
        if not first.is_weight and _are_weights(*others):
            try:
                return _FUSED[function](*args, **kwargs) or traced
            except (TypeError, ValueError):
                return traced
    return traced


def _in_dtype_of_first(function: Function, first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """What the function's in-place form leaves in `first`."""
    return function(first, *args, **kwargs).to(first.dtype)


class Emitter:
    """Adds the nodes for the functions of one trace."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.batches: Value | None = None  # a norm's count, raised just before it normalises

    def finish(self) -> None:
        if self.batches is not None:
            raise Refusal(f"its forward changes {self.batches.name}")

    def emit(self, template: Template, operands: list[Any], count: int) -> tuple[Any, ...]:
        """Gives its `count` results."""
        scope = self.scope
        function = template.function
        args, kwargs = template.fill(operands)
        if not all(type(x) is Value for x in operands):  # a child gave a list
            if function is unpack and len(args[0]) == count:
                return tuple(args[0])
            if template.name == "getitem" and args[1] in range(-len(args[0]), len(args[0])):
                return (args[0][args[1]],)
            raise Refusal("its forward computes with a list")
        if function is F.batch_norm:
            return (scope.add(self._batch_norm(*args, **kwargs)),)
        if function in functions.RANDOM:
            given = inspect.signature(function).bind(*args, **kwargs)
            given.apply_defaults()
            if given.arguments["training"] and given.arguments["p"] != 0:
                return scope.add_several(Opaque(template, tuple(operands)), count)
            return (args[0],)[:count]
        kwargs.pop("inplace", None)
        if count:
            return scope.add_several(_op(function, args, kwargs), count)

        target = args[0]
        if target.is_weight:
            counts = target.name.endswith("num_batches_tracked") and function is Tensor.add_
            if self.batches or not counts or args[1:] != (1,) or kwargs:
                raise Refusal(f"its forward changes {target.name}")
            self.batches = target
            return ()
        pure = functions.IN_PLACE.get(function, function)
        if len(operands) > 1:
            op = Traced.of(_in_dtype_of_first, pure, *args, **kwargs)
        else:
            op = _op(pure, args, kwargs)
        scope.overwrite(target, op, Opaque(template, tuple(operands)))
        return ()

    def _batch_norm(
        self,
        input: Any,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> NormAct:
        tensors = weight, bias, running_mean, running_var
        settings = eps, momentum, training
        is_plain = _are_weights(*tensors) and Value not in map(type, leaves(settings))
        if input.is_weight or not is_plain or not (training or running_mean):
            raise Refusal("its forward computes the arguments of a batch norm")
        batches = self.batches if training else None
        self.batches = None if training else self.batches
        return NormAct(input, Norm(*tensors, float(eps), momentum, bool(training), batches))
