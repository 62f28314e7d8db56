"""The ways of running one case that a benchmark compares."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from agrikern.parity.runs import Setting, float_tensors
from agrikern.program.replay import is_enabled as replays
from agrikern.program.replay import use_replay
from agrikern.runtime.backend import strict, use_backend
from agrikern.swap import freeze, restore
from agrikern.timing.clock import Run
from agrikern.timing.folding import for_inference

CORNER = 128  # a detector is checked on this much of its image, since fp64 convs are slow


@dataclass(frozen=True)
class Workload:
    module: nn.Module  # accelerated
    inputs: Sequence[Any]
    setting: Setting
    is_model: bool  # its input is an image, which needs no gradient
    takes_any_size: bool = True

    @property
    def checked_inputs(self) -> Sequence[Any]:
        if not (self.is_model and self.takes_any_size):
            return self.inputs
        return [image[:2, :, :CORNER, :CORNER] for image in self.inputs]

    def arguments(self, channels_last: bool) -> tuple[Any, ...]:
        inputs = self.setting.inputs(self.inputs, channels_last)
        return tree_map_only(Tensor, Tensor.detach, inputs) if self.is_model else inputs

    @cached_property
    def _for_inference(self) -> nn.Module:
        return for_inference(self.module, self.checked_inputs)

    def baseline(self, channels_last: bool) -> nn.Module:
        """A restored copy. At inference it has BN folded, and activations in place."""
        is_inference = self.setting.mode == "inference"
        module = restore(self.setting.module(self._for_inference if is_inference else self.module))
        if channels_last:
            for parameter in module.parameters():
                if parameter.ndim == 4:
                    parameter.data = parameter.contiguous(memory_format=torch.channels_last)
        return module

    def runner(self, module: Any, channels_last: bool, backend: str = "auto") -> Run:
        """One forward pass or, in training, one forward and backward pass and a `zero_grad`."""
        inputs = self.arguments(channels_last)
        leaves = [*float_tensors(inputs), *module.parameters()]
        upstream: list[Tensor] = []

        def run() -> Any:
            with use_backend(backend), strict(), self.setting.forward_pass():
                result = module(*inputs)
            if self.setting.mode == "inference":
                return result
            outputs = [y for y in float_tensors(result) if y.requires_grad]
            if not upstream:
                upstream.extend(map(torch.randn_like, outputs))
            torch.autograd.backward(outputs, upstream)
            for leaf in leaves:
                leaf.grad = None
            return None

        return run

    def contenders(self, compiled: bool = False) -> dict[str, Run]:
        has_graphs = self.setting.device.type == "cuda" and replays()
        runs = {"eager": self._plain(False), "channels_last": self._plain(True)}
        if has_graphs:
            runs |= self._in_a_graph("eager_graph", self._plain(False))
            runs |= self._in_a_graph("channels_last_graph", self._plain(True))
        if compiled:
            runs["compiled"] = self._compiled(has_graphs)
        ours = self.setting.module(self.module)
        runs["accelerated"] = self.runner(ours, channels_last=False)
        if not self.is_model:  # a model converts its image once, and its blocks see channels-last
            runs["accelerated_channels_last"] = self.runner(ours, channels_last=True)
        if has_graphs and not self.is_model:  # as it runs within a model's graph
            block = self.runner(self.setting.module(self.module), channels_last=True, backend="gpu")
            with use_replay(False):
                runs |= self._in_a_graph("accelerated_graph", block)
        if self.setting.mode == "inference":
            runs["frozen"] = self.runner(freeze(ours), channels_last=not self.is_model)
        return runs

    def _plain(self, channels_last: bool) -> Run:
        """The "reference" back end is for the modules that call our ops themselves."""
        return self.runner(self.baseline(channels_last), channels_last, backend="reference")

    def _in_a_graph(self, name: str, run: Run) -> dict[str, Run]:
        try:
            return {name: captured(run, self.setting)}
        except RuntimeError as error:  # such as a forward that waits for the GPU
            warnings.warn(f"{name} is left out, since its capture failed: {error}", stacklevel=2)
            return {}

    def _compiled(self, has_graphs: bool) -> Run:
        """Without `max_autotune`, which compiles a detector for over five minutes."""
        torch.compiler.reset()
        options: Any = {
            "freezing": self.setting.mode == "inference",
            "triton.cudagraphs": has_graphs,
        }
        module = torch.compile(self.baseline(channels_last=True), dynamic=False, options=options)
        run = self.runner(module, channels_last=True, backend="reference")

        def step() -> Any:
            torch.compiler.cudagraph_mark_step_begin()
            return run()

        return step if has_graphs else run


def captured(run: Run, setting: Setting) -> Run:
    """Replays `run` from a CUDA graph."""
    stream = torch.cuda.Stream(setting.device)
    stream.wait_stream(torch.cuda.current_stream(setting.device))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        for _ in range(setting.calls):
            run()
        with torch.cuda.graph(graph, stream=stream):
            run()

    def replay(keeps_the_weights_alive: Run = run) -> None:
        graph.replay()

    return replay
