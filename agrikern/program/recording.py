"""One call as a forward and a backward CUDA graph, behind one autograd Function."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from agrikern.ops.autograd import Gradients, first_order
from agrikern.ops.dispatch import current_log, record_choices
from agrikern.ops.weight_cast import is_cast
from agrikern.program.ends import NO_ENDS, Ends, FixedResult
from agrikern.program.guard import is_scalar
from agrikern.program.ir import Refusal
from agrikern.program.plan import plans_in_use
from agrikern.runtime import cuda_graphs
from agrikern.runtime.backend import is_plain, needs_graph, set_within
from agrikern.runtime.internals import direct_apply
from agrikern.runtime.maps import storage_address

# Takes the inputs and the weights, and gives lists, tuples or dicts of tensors.
Function = Callable[[Sequence[Tensor], Sequence[Tensor]], Any]


class Memory:
    """A pool of graphs, and whether a backward pass still needs what a forward left in it."""

    def __init__(self, device: torch.device) -> None:
        self.pool = cuda_graphs.GraphPool(device)
        self.lock = threading.Lock()
        self._claim: Callable[[], Tensor | None] = type(None)

    @property
    def is_claimed(self) -> bool:
        return self._claim() is not None

    def claim(self) -> Tensor:
        """A token to save for backward.

        Autograd drops it just when the maps are no longer needed: after a backward pass without
        `retain_graph`, or with the outputs.
        """
        token = torch.empty(0, device="cpu")
        self._claim = weakref.ref(token)
        return token


class _FlatGradients(NamedTuple):
    """Gradients of one dtype side by side, each with its leaf's strides, so one copy takes all."""

    flat: Tensor
    leaves: list[int]
    shapes: list[torch.Size]
    strides: list[tuple[int, ...]]
    offsets: list[int]

    @classmethod
    def of(cls, grads: dict[int, Tensor], leaves: Sequence[Tensor]) -> "_FlatGradients":
        parts = []
        strides = []
        offsets = [0]
        for i, grad in grads.items():
            strides.append(torch.empty_like(leaves[i], device="meta").stride())
            in_memory_order = sorted(range(grad.ndim), key=strides[-1].__getitem__, reverse=True)
            parts.append(grad.permute(in_memory_order).reshape(-1))
            offsets.append(offsets[-1] + grad.numel())
        flat = torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()
        return cls(
            flat, list(grads), [grad.shape for grad in grads.values()], strides, offsets[:-1]
        )

    def copies(self) -> Iterator[Tensor]:
        return map(
            Tensor.as_strided, repeat(self.flat.clone()), self.shapes, self.strides, self.offsets
        )


def _leaves_under(y: Tensor) -> set[int]:
    """The ids of the leaves that get a gradient from y."""
    seen = set()
    waiting: list[Any] = [(y.grad_fn, y.output_nr)]
    while waiting:
        node, output = waiting.pop()
        if is_cast(node):
            waiting.append(node.next_functions[output])
        elif node and node not in seen:
            seen.add(node)
            waiting += node.next_functions
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


@contextmanager
def _without_lasting_effect(weights: Sequence[Tensor], device: torch.device) -> Iterator[None]:
    """On running statistics and on random numbers."""
    before = [weight.detach().clone() for weight in weights]
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        with torch.inference_mode():  # which may also write to tensors that were made in it
            for weight, value in zip(weights, before, strict=True):
                weight.data.copy_(value)


def _with_ends(
    function: Function, ends: Ends, inputs: Sequence[Tensor], weights: Sequence[Tensor]
) -> Any:
    result = function([ends.first(inputs)] if ends.first else inputs, weights)
    return ends.last(inputs, result) if ends.last else result


class Recording:
    """The graphs read the weights by address.

    Inputs are copied in and results are copied out, except where `Ends` read and write them.
    """

    def __init__(
        self,
        function: Function,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        memory: Memory,
        ends: Ends,
    ) -> None:
        """Runs nothing that lasts. Raises Refusal for a function that graphs cannot stand for.

        `function` lies between the `ends`, which only a call without gradients may have.
        """
        self.memory = memory
        device = inputs[0].device
        has_gradients = torch.is_grad_enabled()
        self._is_trained = [has_gradients and weight.requires_grad for weight in weights]
        # Autocast's cache would hand the graph a weight's cast from before the capture.
        uncached = torch.autocast(
            device.type,
            dtype=torch.get_autocast_dtype(device.type),
            enabled=torch.is_autocast_enabled(device.type),
            cache_enabled=False,
        )
        self._plans: list[Any] = []
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(has_gradients),
            uncached,
            set_within(plans_in_use, self._plans),
        ):
            statics = [
                x.detach().clone().requires_grad_(has_gradients and x.requires_grad) for x in inputs
            ]
            with _without_lasting_effect(weights, device), record_choices():
                self._warm_up(partial(_with_ends, function, ends), statics, weights)
                if ends.first:
                    self._first = FixedResult(partial(ends.first, inputs))
                    statics = [self._first.result]
            self._inputs = [x.detach() for x in statics]
            aliases = self._aliases(weights)
            statics = [x.detach().requires_grad_(x.requires_grad) for x in statics]
            with record_choices() as self._choices:
                self._forward, result = memory.pool.capture(lambda: function(statics, aliases))
            self._leaves, self._tree = tree_flatten(result)
            outputs = self._take_outputs()
            self._outputs = [y.detach() for y in outputs]
            self._addresses = set(map(storage_address, (*self._inputs, *self._outputs)))
            self._is_differentiable = list(map(needs_graph, outputs))
            if any(self._is_differentiable):
                self._capture_backward(outputs, [*statics, *compress(aliases, self._is_trained)])

    def _aliases(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """A parameter's AccumulateGrad node belongs to another stream, and would end a capture."""
        pairs = zip(weights, self._is_trained, strict=True)
        return [nn.Parameter(weight.detach()) if trained else weight for weight, trained in pairs]

    def _warm_up(
        self, function: Function, statics: list[Tensor], weights: Sequence[Tensor]
    ) -> None:
        """Plans, compiles and checks the kernels, and lets cuDNN choose: no capture may do that."""
        inputs = [x.clone() for x in statics]
        aliases = self._aliases(weights)
        versions = [x._version for x in inputs]
        leaves, _ = tree_flatten(function(inputs, aliases))
        if versions != [x._version for x in inputs]:
            raise Refusal("it changes its input in place")
        if not all(is_plain(leaf) or is_scalar(leaf) for leaf in leaves):
            raise Refusal("it returns something other than tensors")
        outputs = {id(y): y for y in leaves if isinstance(y, Tensor)}.values()
        given = {storage_address(x) for x in (*inputs, *aliases)}
        storages = [storage_address(y) for y in outputs if y.numel()]
        if len(set(storages) - given) < len(storages):
            raise Refusal("its results share memory with each other or with its input")
        if ends := list(filter(needs_graph, outputs)):
            sources = [
                *(x for x in statics if x.requires_grad),
                *compress(aliases, self._is_trained),
            ]
            with torch.autocast(inputs[0].device.type, enabled=False):
                torch.autograd.grad(
                    ends, sources, list(map(torch.zeros_like, ends)), allow_unused=True
                )

    def _take_outputs(self) -> list[Tensor]:
        """Each tensor among the leaves once. `_positions` says where each leaf's tensor went."""
        outputs = {id(y): y for y in self._leaves if isinstance(y, Tensor)}
        order = list(outputs)
        self._positions = {
            i: order.index(id(y)) for i, y in enumerate(self._leaves) if id(y) in outputs
        }
        self._leaves = [None if id(y) in outputs else y for y in self._leaves]
        return list(outputs.values())

    def _capture_backward(self, outputs: list[Tensor], leaves: list[Tensor]) -> None:
        ends = list(compress(outputs, self._is_differentiable))
        self._upstream = list(map(torch.zeros_like, ends))
        self._leaf_count = len(leaves)
        self._reached = []  # the leaves of each end
        for ids in map(_leaves_under, ends):
            self._reached.append({i for i, leaf in enumerate(leaves) if id(leaf) in ids})
        used = sorted(set().union(*self._reached))

        def backward() -> list[_FlatGradients]:
            # The saved maps are kept to the end, so that `retain_graph` can replay this again.
            grads = torch.autograd.grad(
                ends,
                [leaves[i] for i in used],
                self._upstream,
                retain_graph=True,
                allow_unused=True,
            )
            groups: dict[Any, dict[int, Tensor]] = {}
            for i, grad in zip(used, grads, strict=True):
                if grad is not None:
                    is_input = i < len(self._inputs)  # large, and freed long before the others
                    groups.setdefault(i if is_input else grad.dtype, {})[i] = grad
            return [_FlatGradients.of(group, leaves) for group in groups.values()]

        with torch.autocast(ends[0].device.type, enabled=False):
            self._backward, self._grads = self.memory.pool.capture(backward)

    def replay(self, inputs: Sequence[Tensor], weights: Sequence[Tensor], ends: Ends) -> Any:
        """The caller holds the memory's lock, and has seen that it is not claimed."""
        if any(self._is_differentiable):
            return self._result(_apply(self, *inputs, *compress(weights, self._is_trained)))
        if not ends.last:
            return self._result(self.forward(inputs, ends))
        self._launch(inputs, ends)
        leaves, tree = tree_flatten(ends.last(inputs, self._result(self._outputs)))
        tensors = {id(y): y for y in leaves if isinstance(y, Tensor)}
        copies = {
            key: y.clone() for key, y in tensors.items() if storage_address(y) in self._addresses
        }
        self.memory.pool.release()
        return tree_unflatten([copies.get(id(y), y) for y in leaves], tree)

    def _result(self, outputs: Sequence[Tensor]) -> Any:
        leaves = self._leaves.copy()
        for leaf, position in self._positions.items():
            leaves[leaf] = outputs[position]
        return tree_unflatten(leaves, self._tree)

    def _launch(self, inputs: Sequence[Tensor], ends: Ends) -> None:
        self.memory.pool.wait()
        if ends.first:
            self._first.fill(partial(ends.first, inputs))
        else:
            for static, x in zip(self._inputs, inputs, strict=True):
                static.copy_(x.detach())
        self._forward()
        if (log := current_log()) is not None:
            log += self._choices

    def forward(self, inputs: Sequence[Tensor], ends: Ends = NO_ENDS) -> tuple[Tensor, ...]:
        """Gives copies, which the caller may keep or change."""
        self._launch(inputs, ends)
        outputs = tuple(map(Tensor.clone, self._outputs))
        self.memory.pool.release()
        return outputs

    def backward(self, all_grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        grads = list(compress(all_grads, self._is_differentiable))
        reached: set[int] = set()
        results: list[Tensor | None] = [None] * self._leaf_count
        pool = self.memory.pool
        with self.memory.lock:
            pool.wait()
            for static, grad, leaves in zip(self._upstream, grads, self._reached, strict=True):
                if grad is None:
                    static.zero_()
                else:
                    static.copy_(grad)
                    reached |= leaves
            self._backward()
            # Copies, since autograd adopts them as `.grad`, to which later steps add. A weight that
            # feeds only unused outputs gets None: with a zero, decay and momentum would move it.
            for group in self._grads:
                for leaf, grad in zip(group.leaves, group.copies(), strict=True):
                    results[leaf] = grad if leaf in reached else None
            pool.release()
        return results


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, *leaves: Tensor) -> tuple[Tensor, ...]:
        outputs = recording.forward(leaves[: len(recording._inputs)])
        ctx.recording = recording
        ctx.set_materialize_grads(False)
        pairs = zip(outputs, recording._is_differentiable, strict=True)
        ctx.mark_non_differentiable(*[y for y, differentiable in pairs if not differentiable])
        # Saved, the weights are checked for changes before backward, as PyTorch checks them.
        ctx.save_for_backward(recording.memory.claim(), *[x for x in leaves if x.requires_grad])
        return outputs

    @staticmethod
    @first_order
    def backward(ctx: Any, _: Any, *grads: Tensor | None) -> Gradients:
        return None, *ctx.recording.backward(grads)


_apply = direct_apply(_Replay)
