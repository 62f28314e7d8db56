"""The ways of running one case that a benchmark compares."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from agrikern.parity.rule import Setting, float_tensors
from agrikern.runtime.backend import strict, use_backend
from agrikern.swap import freeze
from agrikern.timing.clock import Run

PYTORCH = ("eager", "channels_last", "compiled")
OURS = ("accelerated", "accelerated_channels_last", "frozen")


@dataclass(frozen=True)
class Workload:
    module: nn.Module
    inputs: Sequence[Any]
    setting: Setting
    is_model: bool  # its input is an image, which needs no gradient

    def baseline(self, channels_last: bool) -> nn.Module:
        """At inference it is as the hosts run it: BN folded, and activations in place."""
        module = self.setting.module(self.module)
        if self.setting.mode == "inference":
            for part in list(module.modules()):
                if fuse := getattr(part, "fuse", None):
                    fuse()
                if hasattr(part, "inplace"):
                    part.inplace = True  # type: ignore[assignment]
        if channels_last:
            for parameter in module.parameters():
                if parameter.ndim == 4:
                    parameter.data = parameter.contiguous(memory_format=torch.channels_last)
        return module

    def runner(self, module: Any, channels_last: bool, backend: str = "auto") -> Run:
        """One forward pass or, in training, one forward and backward pass."""
        inputs = self.setting.inputs(self.inputs, channels_last)
        inputs = tree_map_only(Tensor, Tensor.detach, inputs) if self.is_model else inputs
        leaves, upstream = float_tensors(inputs), list[Tensor]()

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
        runs = {
            "eager": self.runner(self.baseline(False), False, "reference"),
            "channels_last": self.runner(self.baseline(True), True, "reference"),
        }
        if compiled:
            runs["compiled"] = self.runner(self._compiled(), True, "reference")
        ours = self.setting.module(self.module)
        runs["accelerated"] = self.runner(ours, False)
        if not self.is_model:  # a model converts its image once, and its blocks see channels-last
            runs["accelerated_channels_last"] = self.runner(ours, True)
        if self.setting.mode == "inference":
            runs["frozen"] = self.runner(freeze(ours), not self.is_model)
        return runs

    def _compiled(self) -> Any:
        torch.compiler.reset()
        options = {"freezing": self.setting.mode == "inference"}
        if self.setting.device.type == "cuda":
            options |= {"max_autotune": True, "triton.cudagraphs": True}
        return torch.compile(self.baseline(True), dynamic=False, options=dict(options))
