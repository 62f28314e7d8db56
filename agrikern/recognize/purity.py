"""Which code is known to depend on its arguments alone, and so needs no watching."""

import builtins
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_IMPURE_BUILTINS = (
    "__import__ breakpoint compile delattr dir eval exec globals id input locals open print "
    "setattr vars"
)
_BUILTINS = {id(x) for name, x in vars(builtins).items() if name not in _IMPURE_BUILTINS.split()}
_PURE_MODULES = {
    *("math", "operator", "_operator", "itertools", "functools", "_functools", "collections"),
    *("torch.functional", "torch.nn.functional", "torch.nn.modules.utils", "torch._tensor"),
    *("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special"),
}
_PURE_TORCH_CLASSES = (nn.Module, Tensor, torch.Size, torch.finfo, torch.iinfo, torch.device)
# All but the first two are false whenever a kernel of ours runs.
_PURE_TORCH_FUNCTIONS = (
    "is_tensor _assert is_tracing is_scripting is_compiling is_exporting is_in_onnx_export"
)
_WATCHED_PACKAGES = ("agrikern.layers", "agrikern.models")


def is_library(module_name: str) -> bool:
    """Whether this module's frames are left unread.

    PyTorch's own modules read only their attributes, and our references only their arguments.
    """
    package = module_name.partition(".")[0]
    is_ours = package == "agrikern" and not module_name.startswith(_WATCHED_PACKAGES)
    return (
        is_ours
        or package.startswith("namedtuple_")
        or package in ("torch", "enum", "typing", "abc")
    )


def is_pure(value: Any) -> bool:
    """For a function or a class, which may be written in C."""
    module = getattr(value, "__module__", None) or ""
    name = getattr(value, "__name__", "")
    if not isinstance(name, str) or not callable(value):
        return False
    if id(value) in _BUILTINS or isinstance(value, np.ufunc):
        return True
    if not isinstance(value, type | FunctionType | BuiltinFunctionType | MethodDescriptorType):
        return False
    if module in _PURE_MODULES:
        return True
    if module.partition(".")[0] == "torch":
        if isinstance(value, type):
            return issubclass(value, _PURE_TORCH_CLASSES)
        is_operator = getattr(torch._C._VariableFunctions, name, None) is value
        return is_operator or name in _PURE_TORCH_FUNCTIONS.split()
    is_tensor_method = getattr(value, "__objclass__", None) is Tensor.__base__
    return is_tensor_method or is_library(module)
