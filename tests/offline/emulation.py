"""What the emulated checks share."""

import pytest
import torch

from agrikern.ops.dispatch import OPS
from agrikern.parity import first_use, rule
from agrikern.testing import verify
from agrikern.testing.catalog import select

CUDA_OPS = ("op/pyramid/", "op/depthwise/")  # the rest are Triton


def checks(cases, dtypes):
    target = verify.Target("emulated", "gpu", torch.device("cpu"), dtypes, first_call_only=True)
    return [
        pytest.param(check, id=f"{check.case.name}-{check.variant}")
        for check in verify.plan(cases, [target])
        # Gradients in eval mode differ from training's only in norm_act's kernels.
        if check.mode != "eval" or "norm_act" in check.case.name
    ]


def op_cases(cuda):
    return [case for case in select(["op/"]) if case.name.startswith(CUDA_OPS) == cuda]


def _takes_both_layouts(case):
    """Only convs' launchers see NCHW. For the other ops it is converted, so one case shows that."""
    group, op, *rest = case.name.split("/")
    return group != "op" or op == "conv" or rest == [OPS[op].cases[0].name]


def assert_passes(check, monkeypatch):
    monkeypatch.setattr(first_use, "passed", lambda *_: True)
    if not _takes_both_layouts(check.case):
        monkeypatch.setattr(rule, "LAYOUTS", {"channels-last": True})
    outcome = verify.run(check)
    assert outcome.ok, outcome.detail
    assert outcome.status == "passed" or check.mode != "inference", outcome.detail
