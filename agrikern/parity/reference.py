"""The fp64 reference for one input, and how far a result is from it."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from agrikern.parity.decisive import decisive_inputs, margin_of
from agrikern.parity.kinks import Kinks
from agrikern.parity.runs import Results, Setting, float_tensors, run
from agrikern.runtime.backend import use_backend

SMALL_CASE = 100_000  # input elements
MAX_FLIPS = 16  # decisions that are tried, at one fp64 pass each


def scales(reference: Results) -> dict[str, float]:
    """What each tensor's error is relative to: its norm."""
    norms = {name: float(x.norm()) for name, x in reference.items()}
    largest = max((n for name, n in norms.items() if name.startswith("gradient")), default=0.0)

    def scale(name: str) -> float:
        # A gradient that is zero in exact arithmetic, such as a conv's bias under BN.
        vanishes = name.startswith("gradient") and norms[name] < 1e-10 * largest
        return (largest if vanishes else norms[name]) or 1.0

    return {name: scale(name) for name in reference}


def errors(results: Results, reference: Results) -> dict[str, float]:
    """‖result − reference‖ / ‖reference‖ for each tensor of the reference."""

    def distance(name: str) -> float:
        if name not in results or results[name].shape != reference[name].shape:
            return math.inf
        return float((results[name] - reference[name]).norm())

    return {name: distance(name) / scale for name, scale in scales(reference).items()}


class Reference:
    """Plain PyTorch in fp64, with the inputs and upstream gradients that every run must use.

    `module` and `inputs` are already rounded to the setting's dtype.
    """

    def __init__(
        self, module: nn.Module, inputs: Sequence[Any], setting: Setting, generator: torch.Generator
    ) -> None:
        # A small case's reference owes nothing to the card. A large one's takes minutes off it.
        self.is_small = sum(x.numel() for x in float_tensors(inputs)) < SMALL_CASE
        device = torch.device("cpu") if self.is_small else setting.device
        self._exact = Setting(device, torch.float64, setting.mode)
        self._module = module
        self._margin = margin_of(setting.dtype)
        self._can_flip = False
        self.inputs = inputs
        self.upstream: list[Tensor] | None = None
        if setting.mode != "inference":
            decisive = decisive_inputs(module, inputs, setting, self._exact)
            self.inputs = decisive.inputs
            self._can_flip = decisive.undecided > 0
            self.upstream = [
                torch.randn(shape, generator=generator, device="cpu").to(setting.dtype)
                for shape in decisive.output_shapes
            ]
        self.results = self._run()

    def _run(self, kinks: Kinks | None = None) -> Results:
        module = self._exact.module(self._module)
        inputs = self._exact.inputs(self.inputs, channels_last=False)
        with use_backend("reference"), kinks or nullcontext():
            return run(module, inputs, self._exact, self.upstream)

    def flipped_towards(self, results: Results) -> Results:
        """The reference with each undecided kink taken to the side that is closer to `results`."""
        if not self._can_flip:
            return self.results

        def distance(reference: Results) -> float:
            return math.hypot(*errors(results, reference).values())

        kinks = Kinks(self._margin)
        nearest = self._run(kinks)
        flipped: list[float] = []
        for gap in kinks.undecided()[:MAX_FLIPS]:
            candidate = self._run(Kinks(self._margin, flipped=[*flipped, gap]))
            if distance(candidate) < distance(nearest):
                nearest = candidate
                flipped.append(gap)
        return nearest
