"""Notes which operations a forward runs, and what it asks about the size of its input."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from agrikern.recognize.observer import is_in_a_reference

# Moving and reshaping data, which any kind may do.
PLUMBING = frozenset([
    "_to_copy", "_unsafe_view", "alias", "cat", "clone", "copy_", "detach",
    "expand", "lift_fresh", "permute", "repeat", "select", "slice", "split", "split_with_sizes",
    "squeeze", "stack", "t", "transpose", "unbind", "unsqueeze", "view",
])  # fmt: skip


_ARITHMETIC = "add sub mul floordiv mod"
_QUESTIONS = "eq ne lt le gt ge bool int float hash truediv rtruediv pow and rshift neg"


def _is_constant(number: Any, constant: int | None) -> bool:
    return type(number) is int and number == constant


def _watched_size(questions: list[Any], may_compare: bool, limit: int | None) -> type:
    """An int whose arithmetic stays watched, and that notes each use that could steer a branch."""

    class Size(int):
        pass

    def note(name: str, *numbers: Any) -> None:
        if not is_in_a_reference():
            questions.append((name, *(int.__int__(n) for n in numbers if isinstance(n, int))))

    def arithmetic(name: str) -> Any:
        def method(self: int, other: Any) -> Any:
            result = getattr(int, name)(self, other)
            if result is NotImplemented and isinstance(other, float):
                note(name, self)
            return Size(result) if isinstance(result, int) else result

        return method

    def question(name: str) -> Any:
        def method(self: int, *others: Any) -> Any:
            tests_a_cache = name in ("__eq__", "__ne__") and isinstance(others[0], Size)
            tests_the_limit = name in ("__lt__", "__gt__") and _is_constant(others[0], limit)
            if not (may_compare and tests_a_cache) and not tests_the_limit:
                note(name, self, *others)
            return getattr(int, name)(self, *others)

        return method

    for name in _ARITHMETIC.split():
        for dunder in (f"__{name}__", f"__r{name}__"):
            setattr(Size, dunder, arithmetic(dunder))
    for name in _QUESTIONS.split():
        setattr(Size, f"__{name}__", question(f"__{name}__"))
    return Size


class SizeQuestions(TorchFunctionMode):
    def __init__(self, may_compare: bool, limit: int | None = None) -> None:
        """Allows testing two sizes for equality, as a cache does, and a size against `limit`."""
        super().__init__()
        self.questions: list[Any] = []
        self._size = _watched_size(self.questions, may_compare, limit)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        asked = len(self.questions)
        result = func(*args, **(kwargs or {}))
        del self.questions[asked:]  # PyTorch's own checks
        if isinstance(result, torch.Size):
            return torch.Size(map(self._size, result))
        if func is Tensor.__len__ and not is_in_a_reference():
            self.questions.append(("len", result))
        return self._size(result) if func in (Tensor.size, Tensor.numel) else result


class Operations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter[str]()
        self.own: set[str] = set()  # those outside our references, which are known
        self.calls_references = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first use imports all of Dynamo, which takes over a second."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        name = name if name in PLUMBING else name.removesuffix("_")
        self.counts[name] += 1
        if name == "hardtanh" and args[1:] == (0, 6):
            self.counts["relu6"] += 1
        if is_in_a_reference():
            self.calls_references = True
        else:
            self.own.add(name)
        return func(*args, **(kwargs or {}))
