"""What the emulated checks share."""

import pytest
import torch

from agrikern.parity import first_use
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


def assert_passes(check, monkeypatch):
    monkeypatch.setattr(first_use, "passed", lambda *_: True)
    outcome = verify.run(check)
    assert outcome.ok, outcome.detail
    assert outcome.status == "passed" or check.mode != "inference", outcome.detail
