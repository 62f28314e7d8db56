"""A kernel that lacks scratch is called again, so it must not change its inputs before it asks."""

import copy

import pytest
import torch

from agrikern.parity.rule import Setting, float_tensors
from agrikern.runtime import native
from agrikern.testing.catalog import select
from tests.support import error


@pytest.mark.parametrize("channels_last", [False, True], ids=["nchw", "channels-last"])
@pytest.mark.parametrize("mode", ["inference", "training"])
@pytest.mark.parametrize("case", select(["layer/"]), ids=lambda case: case.name)
def test_each_kernel_may_start_without_scratch(case, mode, channels_last, monkeypatch):
    setting = Setting(mode=mode)
    module, given = case.build()

    def results():
        torch.manual_seed(0)
        block = setting.module(copy.deepcopy(module))
        with setting.forward_pass():
            outputs = float_tensors(block(*setting.inputs(given, channels_last)))
        if mode == "training":
            sum(y.square().sum() for y in outputs).backward()
        return outputs, [p.grad for p in block.parameters() if p.grad is not None]

    def without_scratch(*arguments, call=native.call):
        native.release_scratch()
        call(*arguments)

    expected = results()
    monkeypatch.setattr(native, "call", without_scratch)
    assert error(results(), expected) == 0
