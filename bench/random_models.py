"""Cases of other libraries' models, with random weights whose signal stays in range."""

import torch

import agrikern
from agrikern.parity.case import Case, randomize
from agrikern.testing.conditioning import tame_growth


def random_model_case(name, make, shape):
    def module():
        generator = torch.Generator().manual_seed(0)
        model = make()
        randomize(model, generator)
        tame_growth(model, [torch.rand(2, 3, 128, 128, generator=generator)])
        return agrikern.accelerate(model)

    return Case(f"model/{name}", module, [shape], keeps_weights=True)
