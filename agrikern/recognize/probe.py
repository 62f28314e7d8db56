"""Proves a block whose forward computes with tensors, and so cannot be traced on tokens.

It must run only the operations of its kind, ask nothing about the size of its input, and agree in
fp64 with the nodes that would replace it.
"""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only, tree_structure

from agrikern.parity import rule
from agrikern.parity.case import randomize
from agrikern.parity.runs import Mode, Results
from agrikern.program.builder import Builder
from agrikern.program.executable import Executable
from agrikern.program.guard import Guard
from agrikern.program.ir import Refusal, leaves
from agrikern.program.nodes import Opaque
from agrikern.program.passes import Options, optimize
from agrikern.program.plan import Context
from agrikern.recognize.copies import in_double
from agrikern.recognize.modules import Method, unwrapped
from agrikern.recognize.observer import observing
from agrikern.recognize.operations import PLUMBING, Operations, SizeQuestions
from agrikern.recognize.proposal import TRIAL_SIZES, Proposal, Proven, Seen
from agrikern.recognize.reads import Reads
from agrikern.recognize.scope import Compilation, Scope
from agrikern.runtime.backend import use_backend

TOLERANCE = 1e-9
SCALES = (1.0, 30.0, 0.03)
# A forward that reads these may do something else on a GPU, or in half precision.
DEVICE_QUESTIONS = {"is_cuda", "is_cpu", "float16", "bfloat16", "is_contiguous", "element_size"}


def prove(block: nn.Module, method: Method, proposal: Proposal, reads: Reads) -> Proven:
    """The first variant that computes what `method` does, in the block's present mode."""
    reads.descendants = True
    reads.bakes_tensors = True
    reads.names.add("forward")
    if proposal.caches_grids:
        lists = {name: x for name, x in vars(block).items() if isinstance(x, list)}
        reads.ignored = {name for name, x in lists.items() if x and isinstance(x[0], Tensor)}
    reads.ignored |= proposal.caches
    if proposal.caches and method is not unwrapped(type(block).forward):
        raise Refusal("a subclass calls this forward, and may read the grids that it caches")
    reasons = []
    try:
        with use_backend("reference"), _InDoubleOnTheCpu(proposal.caches_grids) as double:
            twin = in_double(block)
            if proposal.simplify:
                proposal.simplify(twin)
            seen = _observe(twin, method, proposal, reads, double)
            trial = functools.cache(functools.partial(_Trial, twin, method, proposal))
            for variant in proposal.variants(seen):
                found = (trial(seed).disagreement(variant) for seed in range(len(SCALES)))
                if (reason := next(filter(None, found), None)) is None:
                    return variant
                reasons.append(reason)
    except Refusal:
        raise
    except Exception as error:  # the user's code, run on made-up inputs
        raise Refusal(f"it could not be run ({type(error).__name__}: {error})") from None
    raise Refusal(": ".join(["it is no known variant", *reasons[:1]]))


class _InDoubleOnTheCpu(TorchFunctionMode):
    """Keeps the copy there, where pasted code or PyTorch would not."""

    def __init__(self, skips_casts: bool) -> None:
        """`skips_casts` is for kinds whose variants take note of `Seen.casts_to_float32`."""
        super().__init__()
        self.skips_casts = skips_casts
        self.has_skipped_a_cast = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.skips_casts and func is Tensor.float and args[0].dtype is torch.float64:
            self.has_skipped_a_cast = True
            return args[0]
        if func is F.hardsigmoid:  # its gradient has 1/6 in fp32
            return F.relu6(args[0] + 3) / 6
        return args[0] if func is Tensor.cuda else func(*args, **(kwargs or {}))


def _draw(proposal: Proposal, size: tuple[int, int, int], generator: torch.Generator) -> Any:
    def tensor(shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")

    return tree_map(tensor, proposal.shapes(*size), is_leaf=lambda shape: isinstance(shape, tuple))


def _observe(
    twin: nn.Module, method: Method, proposal: Proposal, reads: Reads, double: _InDoubleOnTheCpu
) -> Seen:
    generator = torch.Generator().manual_seed(0)
    counts = Counter[str]()
    questions = []
    for size in ((2, 5, 7), (3, 7, 4)):
        x = _draw(proposal, size, generator)
        sizes = SizeQuestions(proposal.caches_grids or proposal.has_one_size, proposal.limit)
        operations = Operations()
        with torch.no_grad(), observing(twin, method, reads), sizes, operations:
            method(twin, x)
        counts |= operations.counts
        questions.append(sizes.questions)
        if foreign := operations.own - PLUMBING - set(proposal.operations.split()):
            raise Refusal(f"its forward uses {', '.join(sorted(foreign))}")
    # Questions about channels and ranks are the same at both sizes.
    if questions[0] != questions[1]:
        raise Refusal("its forward depends on the size of its input")
    if asked := reads.names & DEVICE_QUESTIONS:
        raise Refusal(f"its forward reads `{min(asked)}`")
    return Seen(counts, operations.calls_references, double.has_skipped_a_cast)


@torch.no_grad()
def _scrambled(block: nn.Module, generator: torch.Generator) -> nn.Module:
    """With every real-valued tensor redrawn, so that the proof holds whatever they become."""
    twin = in_double(block)
    randomize(twin, generator)
    for parameter in twin.parameters():
        if parameter.ndim == 1 and len(parameter) > 1:  # both signs, so that a ReLU of them shows
            parameter[:2] = parameter[:2].abs() * parameter.new_tensor([-0.5, 2])
    for module in twin.modules():
        for name, tensor in (*module._buffers.items(), *vars(module).items()):
            if isinstance(tensor, Tensor) and tensor.is_floating_point() and "running_" not in name:
                noise = torch.rand((2, *tensor.shape), generator=generator, device="cpu")
                tensor.mul_(0.5 + noise[0]).add_(0.1 * noise[1])
    return twin


def _with_ties(x: Tensor) -> Tensor:
    """Whole numbers tie over an image, and a column of zeros ties over the channels."""
    return x.round().index_fill(3, torch.tensor([1]), 0)


def _run_variant(variant: Proven, block: nn.Module, x: Any) -> Any:
    """Through the passes, with the block's children as they are."""
    inputs = list(leaves(x))
    builder = Builder(len(inputs))
    compilation = Compilation(
        builder, Guard(block), None, lambda scope, x: scope.add(Opaque(scope.as_value(), (x,)))
    )
    result = variant.emit(
        Scope(compilation, block), builder.inputs if isinstance(x, list) else builder.inputs[0]
    )
    options = Options(with_gradients=torch.is_grad_enabled(), channels_last=False)
    tensors = compilation.guard.tensors(block) or []
    executable = Executable(
        optimize(builder.finish(result), options), len(tensors), compilation.modules
    )
    values = executable.values(block, tensors, inputs)
    for stage in executable.stages:
        stage.run(values, Context((), is_host_bound=False))
    return executable.result(values)


class _Runner(nn.Module):
    """A block behind one way of calling it. Each call gets a list of its own to overwrite."""

    def __init__(self, block: nn.Module, call: Callable[[nn.Module, Any], Any]) -> None:
        super().__init__()
        self.block = block
        self.call = call

    def forward(self, x: Any) -> Any:
        result = self.call(self.block, list(x) if isinstance(x, list) else x)
        self.structure = tree_structure(result)
        return result


class _Outcome(NamedTuple):
    results: Results
    structure: Any


class _Trial:
    """One draw of the weights and the input, and what the block's own forward gives for it."""

    def __init__(self, block: nn.Module, method: Method, proposal: Proposal, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.source = _scrambled(block, self.generator)
        x = _draw(proposal, TRIAL_SIZES[seed], self.generator)
        spread = (
            _with_ties if SCALES[seed] == 1 else functools.partial(torch.mul, other=SCALES[seed])
        )
        self.x = tree_map_only(Tensor, spread, x)
        # The hosts' heads decode in place, which autograd refuses.
        self.has_gradients = block.training or not proposal.caches_grids
        self.upstream: list[Tensor] | None = None
        theirs = _Runner(in_double(self.source), method)
        if proposal.caches_grids:
            with torch.no_grad():  # another size, so that no grid from before the draw is used
                theirs(_draw(proposal, (2, 3, 2), self.generator))
        self.expected = [self._run(theirs, mode) for mode in self._modes()]

    def _modes(self) -> tuple[Mode, ...]:
        return ("inference", "eval") if self.has_gradients else ("inference",)

    def _run(self, runner: _Runner, mode: Mode) -> _Outcome:
        setting = rule.Setting(dtype=torch.float64, mode=mode)
        inputs = setting.inputs([self.x], channels_last=False)
        results = rule.run(runner, inputs, setting, None if mode == "inference" else self.upstream)
        if not all(map(torch.equal, rule.float_tensors(inputs), rule.float_tensors(self.x))):
            raise Refusal("it changes its input in place")
        if self.upstream is None:
            outputs = [y for name, y in results.items() if name.startswith("output ")]
            self.upstream = [
                torch.randn(y.shape, generator=self.generator, device="cpu") for y in outputs
            ]
        return _Outcome(results, runner.structure)

    def disagreement(self, variant: Proven) -> str | None:
        ours = _Runner(in_double(self.source), functools.partial(_run_variant, variant))
        for mode, expected in zip(self._modes(), self.expected, strict=True):
            results, structure = self._run(ours, mode)
            if structure != expected.structure:
                return "it returns something else"
            for name, error in rule.errors(results, expected.results).items():
                if not error <= TOLERANCE:
                    return f"{name.replace('block.', '')} differs by {error:.1e}"
        return None
