"""A stand-in for CUDA graphs on the CPU, with the properties that make them hard to use.

A capture runs nothing. A replay repeats the recorded calls on the recorded addresses, and runs no
Python of the model's. Graphs of one pool overwrite each other's memory.
"""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from agrikern.runtime import cuda_graphs, cuda_launch, internals, native

WAITS = ("_local_scalar_dense", "nonzero", "equal")
_state = threading.local()


def _address(x):
    return x.untyped_storage().data_ptr()


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


class Graph(TorchDispatchMode):
    def __init__(self, pool):
        super().__init__()
        self.pool = pool
        self.calls = []
        self.own = {}  # the memory that it allocated, by address
        self.read = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if name in WAITS:
            raise RuntimeError("operation not permitted when stream is capturing")
        given = args, kwargs or {}
        self.read.update(map(_address, _tensors(given)))
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **given[1])
        aliases = tree_map_only(torch.Tensor, torch.Tensor.detach, given)
        originals = {}

        def spared(x):
            if _address(x) in self.own:
                return x
            copy = x.clone()
            originals[id(copy)] = x
            return copy

        if op._schema.is_mutable or "batch_norm" in name:
            given = tree_map_only(torch.Tensor, spared, given)
        if name.startswith("grid_sampler"):  # maps hold garbage now, and NaN would crash it
            given = tree_map_only(torch.Tensor, torch.zeros_like, given)
        result = op(*given[0], **given[1])
        result = tree_map_only(torch.Tensor, lambda x: originals.get(id(x), x), result)
        outputs = [x.detach() for x in _tensors(result)]
        self.own.update({_address(x): x for x in outputs if _address(x) not in self.read})
        self.calls.append(lambda: self._repeat(op, aliases, outputs))
        return result

    @staticmethod
    def _repeat(op, given, outputs):
        for recorded, new in zip(outputs, _tensors(op(*given[0], **given[1])), strict=True):
            if _address(recorded) != _address(new):
                recorded.copy_(new)

    def replay(self):
        GraphPool.replays += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for other in self.pool.graphs:
                if other is self or self.read.isdisjoint(other.own):
                    for x in other.own.values():
                        x.untyped_storage().fill_(255)  # NaN in every floating-point dtype
            for call in self.calls:
                call()


class GraphPool:
    captures = 0
    replays = 0

    @staticmethod
    def serves(device):
        return True

    @staticmethod
    def is_capturing():
        return getattr(_state, "graph", None) is not None

    def __init__(self, device):
        self.graphs = []

    def capture(self, function):
        graph = _state.graph = Graph(self)
        try:
            with torch.random.fork_rng(devices=[]), graph:
                result = function()
        finally:
            _state.graph = None
        GraphPool.captures += 1
        self.graphs.append(graph)
        return graph.replay, result

    def wait(self):
        pass

    def release(self):
        pass


@contextmanager
def counted_graphs(device):
    """Gives an object that counts `captures` and `replays`. On a card, the graphs are real."""
    GraphPool.captures = GraphPool.replays = 0
    if device == "cuda":
        with _real_graphs():
            yield GraphPool
        return

    def recorded(launch):
        def call(*arguments):
            if GraphPool.is_capturing():
                _state.graph.calls.append(lambda: launch(*arguments))
            else:
                launch(*arguments)

        return call

    def other_modes(count=internals._dispatch_modes):
        return count() - GraphPool.is_capturing()

    with (
        patch.object(cuda_graphs, "GraphPool", GraphPool),
        patch.object(native, "call", recorded(native.call)),
        patch.object(cuda_launch, "submit", recorded(cuda_launch.submit)),
        patch.object(internals, "_dispatch_modes", other_modes),
    ):
        yield GraphPool


@contextmanager
def _real_graphs():
    def capture(pool, function, original=cuda_graphs.GraphPool.capture):
        replay, result = original(pool, function)
        GraphPool.captures += 1

        def counted():
            GraphPool.replays += 1
            replay()

        return counted, result

    with patch.object(cuda_graphs.GraphPool, "capture", capture):
        yield
