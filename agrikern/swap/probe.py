"""Proves a block whose forward computes with tensors, and so cannot be traced on tokens.

It must run only the operations of its kind, ask nothing about the size of its input, and agree in
fp64 with the step that would replace it.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only, tree_structure

from agrikern.layers.fusion import Binder, Feature, Refusal
from agrikern.parity import rule
from agrikern.parity.case import randomize
from agrikern.runtime.backend import use_backend
from agrikern.swap.copies import in_double, stateless

TOLERANCE = 1e-9
SCALES = (1.0, 30.0, 0.03)

# Moving and reshaping data, which any kind may do.
PLUMBING = frozenset([
    "_to_copy", "_unsafe_view", "alias", "cat", "clone", "copy_", "detach",
    "expand", "lift_fresh", "permute", "repeat", "select", "slice", "split", "split_with_sizes",
    "squeeze", "stack", "t", "transpose", "unbind", "unsqueeze", "view",
])  # fmt: skip


@dataclass(frozen=True)
class Kind:
    """What a matcher knows of its kind of block."""

    operations: Collection[str]  # ATen's names, without the in-place underscore
    shapes: Callable[
        [int, int, int], Any
    ]  # of the argument, from a batch size, a height and a width
    compares_sizes: bool = False  # it may test two sizes for equality, as a cache does


def _watched_size(questions: list[Any], kind: Kind) -> type:
    """An int whose arithmetic stays watched, and that notes each use that could steer a branch."""

    class Size(int):
        pass

    def arithmetic(name: str) -> Any:
        def method(self: int, other: Any) -> Any:
            result = getattr(int, name)(self, other)
            if result is NotImplemented and isinstance(other, float):
                questions.append((name, int.__int__(self)))
            return Size(result) if isinstance(result, int) else result

        return method

    def question(name: str) -> Any:
        def method(self: int, *others: Any) -> Any:
            cache_test = name in ("__eq__", "__ne__") and isinstance(others[0], Size)
            if not (kind.compares_sizes and cache_test):
                questions.append(
                    (name, *(int.__int__(n) for n in (self, *others) if isinstance(n, int)))
                )
            return getattr(int, name)(self, *others)

        return method

    for name in ("add", "sub", "mul", "floordiv", "mod"):
        for dunder in (f"__{name}__", f"__r{name}__"):
            setattr(Size, dunder, arithmetic(dunder))
    for name in [
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "bool",
        "int",
        "float",
        "hash",
        "truediv",
        "rtruediv",
        "pow",
        "and",
        "rshift",
        "neg",
    ]:
        setattr(Size, f"__{name}__", question(f"__{name}__"))
    return Size


class _Sizes(TorchFunctionMode):
    def __init__(self, kind: Kind) -> None:
        super().__init__()
        self.questions: list[Any] = []
        self.size = _watched_size(self.questions, kind)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        asked = len(self.questions)
        result = func(*args, **(kwargs or {}))
        del self.questions[asked:]  # PyTorch's own checks
        if isinstance(result, torch.Size):
            return torch.Size(map(self.size, result))
        if func is Tensor.__len__:
            self.questions.append(("len", result))
        return self.size(result) if func in (Tensor.size, Tensor.numel) else result


class _Operations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names = Counter[str]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        self.names[name if name in PLUMBING else name.removesuffix("_")] += 1
        return func(*args, **(kwargs or {}))


class _Runner(nn.Module):
    """A block behind one way of calling it. Each call gets a list of its own to overwrite."""

    def __init__(self, block: nn.Module, call: Callable[[nn.Module, Any], Any]) -> None:
        super().__init__()
        self.block, self.call = block, call

    def forward(self, x: Any) -> Any:
        self.result = self.call(self.block, list(x) if isinstance(x, list) else x)
        return self.result


def _draw(kind: Kind, size: tuple[int, int, int], generator: torch.Generator) -> Any:
    def tensor(shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")

    return tree_map(tensor, kind.shapes(*size), is_leaf=lambda shape: isinstance(shape, tuple))


class _Exactly(TorchFunctionMode):
    """Keeps the copy on the CPU and in fp64, where pasted code or PyTorch would not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.hardsigmoid:  # its gradient has 1/6 in fp32
            return F.relu6(args[0] + 3) / 6
        return args[0] if func is Tensor.cuda else func(*args, **(kwargs or {}))


def _observe(block: nn.Module, method: Callable[..., Any], kind: Kind) -> Counter[str]:
    """How often one call runs each operation."""
    generator, seen = torch.Generator().manual_seed(0), Counter[str]()
    for training in (False, True):
        runner, asked = _Runner(in_double(block), method).train(training), []
        for size in ((2, 5, 7), (3, 11, 4)):
            x, sizes, operations = _draw(kind, size, generator), _Sizes(kind), _Operations()
            with torch.no_grad(), stateless(runner.block), sizes, operations:
                runner(x)
            seen |= operations.names
            asked.append(sizes.questions)
        if foreign := seen.keys() - PLUMBING - set(kind.operations):
            raise Refusal(f"its forward uses {', '.join(sorted(foreign))}")
        # Questions about channels and ranks are the same at both sizes.
        if asked[0] != asked[1]:
            raise Refusal("its forward depends on the size of its input")
    return seen


@torch.no_grad()
def _scrambled(block: nn.Module, generator: torch.Generator) -> nn.Module:
    twin = in_double(block)
    randomize(twin, generator)
    for parameter in twin.parameters():
        if parameter.ndim == 1 and len(parameter) > 1:  # both signs, so that a ReLU of them shows
            parameter[:2] = parameter[:2].abs() * parameter.new_tensor([-0.5, 2])
    for name, buffer in twin.named_buffers():
        if buffer.is_floating_point() and "running_" not in name:
            noise = torch.rand((2, *buffer.shape), generator=generator, device="cpu")
            buffer.mul_(0.5 + noise[0]).add_(0.1 * noise[1])
    return twin


def _with_ties(x: Tensor) -> Tensor:
    """Whole numbers tie over an image, and a column of zeros ties over the channels."""
    return x.round().index_fill(3, torch.tensor([1]), 0)


def _disagreement(
    block: nn.Module, method: Callable[..., Any], kind: Kind, binder: Binder
) -> str | None:
    def fused(twin: nn.Module, x: Any) -> Any:
        return binder(twin)(Feature(False, x)).plain()

    for seed, scale in enumerate(SCALES):
        generator = torch.Generator().manual_seed(seed)
        source = _scrambled(block, generator)
        x = _draw(kind, (2, 5 + 2 * seed, 9 - 3 * seed + seed // 2), generator)
        x = tree_map_only(Tensor, _with_ties if scale == 1 else partial(torch.mul, other=scale), x)
        for mode in ("inference", "training"):
            setting = rule.Setting(dtype=torch.float64, mode=mode)
            theirs, ours = (
                _Runner(in_double(source), call).train(mode == "training")
                for call in (method, fused)
            )
            with torch.no_grad():  # the first size empties any cache, and the second fills it
                for other in (_draw(kind, (2, 13, 3), generator), x):
                    outputs = rule.float_tensors(theirs(other))
                    ours(other)
            upstream = [torch.randn(y.shape, generator=generator, device="cpu") for y in outputs]
            results = []
            for runner in (theirs, ours):
                inputs = setting.inputs([x], channels_last=False)
                results.append(
                    rule.run(runner, inputs, setting, upstream if mode == "training" else None)
                )
                if not all(map(torch.equal, rule.float_tensors(inputs), rule.float_tensors(x))):
                    return "it changes its input in place"
            if tree_structure(theirs.result) != tree_structure(ours.result):
                return "it returns something else"
            for name, error in rule.errors(results[1], results[0]).items():
                if not error <= TOLERANCE:
                    return f"{name.replace('block.', '')} differs by {error:.1e} in {mode}"
    return None


def prove(
    block: nn.Module,
    method: Callable[..., Any],
    kind: Kind,
    propose: Callable[[Counter[str]], Iterable[Binder]],
) -> Binder:
    """The first binder that computes what `method` does, of those proposed for its operations."""
    reasons = []
    try:
        with torch.random.fork_rng(devices=[]), use_backend("reference"), _Exactly():
            for binder in propose(_observe(block, method, kind)):
                if (reason := _disagreement(block, method, kind, binder)) is None:
                    return binder
                reasons.append(reason)
    except Refusal:
        raise
    except Exception as error:  # the user's code, run on made-up inputs
        raise Refusal(f"it could not be run ({type(error).__name__}: {error})") from None
    raise Refusal(": ".join(["it is no known variant", *reasons[:1]]))
