"""Watches one step of a plan on the CPU: which kernels it calls, and on what memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from agrikern.runtime import native
from agrikern.runtime.backend import is_plain
from agrikern.runtime.maps import ALLOCATORS, storage_address

# The PyTorch functions that touch no value. `__get__` reads an attribute, such as a shape.
QUERIES = frozenset(
    "__len__ data_ptr dim element_size is_contiguous is_floating_point is_neg numel size "  # noqa: SIM905
    "stride".split()
)
VIEWS = frozenset(  # unless they copy
    "__get__ __getitem__ chunk contiguous detach flatten float narrow permute reshape split "  # noqa: SIM905
    "split_with_sizes squeeze to transpose unbind unflatten unsqueeze view".split()
)


class Footprint(NamedTuple):
    """Where a tensor lay, and its form."""

    begin: int
    end: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor) -> "Footprint":
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        end = x.data_ptr() + (last + 1) * x.element_size()
        return cls(x.data_ptr(), end, tuple(x.shape), x.stride(), x.dtype)

    def overlaps(self, other: "Footprint") -> bool:
        return self.begin < other.end and other.begin < self.end


class Recording(NamedTuple):
    """A step that only allocated, took views and called our kernels."""

    calls: Any  # a Sequence of sequence.h
    operands: dict[int, Footprint]  # by place, apart from constants
    allocations: list[Footprint]
    results: list[Any]  # each a Footprint, or a value that every call gives


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.allocated: list[Tensor] = []  # kept, so that no address is used twice
        self.touches_values = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if self.touches_values or name in QUERIES:
            return result
        if function in ALLOCATORS:
            self.allocated.append(result)
        elif name not in VIEWS or not _is_view(result, args, kwargs or {}):
            self.touches_values = True
        return result


def _tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, list | tuple):
        return [x for branch in tree for x in _tensors(branch)]
    return [tree] if isinstance(tree, Tensor) else []


def _is_view(result: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """A tensor among the other arguments would be an index, whose value picks the view."""
    given = _tensors([args, list(kwargs.values())])
    return len(given) == 1 and all(
        is_plain(y)
        and y.dtype is given[0].dtype
        and storage_address(y) == storage_address(given[0])
        for y in _tensors(result)
    )


def _is_addressable(x: Any) -> bool:
    return is_plain(x) and x.is_cpu and x.numel() > 0


def _is_fixed(value: Any) -> bool:
    """A size or the like, which the plan's signature settles."""
    if isinstance(value, tuple):
        return all(map(_is_fixed, value))
    return value is None or isinstance(value, int | float | torch.dtype | torch.device)


def record(
    step: Callable[[], Any], variables: Mapping[int, Any], result_count: int
) -> tuple[Any, Recording | None]:
    """Runs the step, and gives its result. `variables` are its operands that are not constants."""
    if not all(_is_addressable(x) or _is_fixed(x) for x in variables.values()):
        return step(), None
    with native.record_calls() as calls, _Watcher() as watcher:
        result = step()
    results = result if result_count > 1 and isinstance(result, tuple) else (result,)
    made = [*watcher.allocated, *results]
    if watcher.touches_values or not all(_is_addressable(y) or _is_fixed(y) for y in made):
        return result, None
    recording = Recording(
        calls=calls,
        operands={place: Footprint.of(x) for place, x in variables.items() if is_plain(x)},
        allocations=list(map(Footprint.of, watcher.allocated)),
        results=[Footprint.of(y) if is_plain(y) else y for y in results],
    )
    return result, recording
