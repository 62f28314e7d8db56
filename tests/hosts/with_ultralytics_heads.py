"""Run by test_ultralytics.py. Every head of the installed ultralytics, beside its own forward."""

import copy
import sys

import torch
from torch.utils._pytree import tree_flatten
from ultralytics.nn import modules
from ultralytics.nn.modules import head as heads

import agrikern
from tests.support import error, kernels_run, randomized

WIDTHS = (16, 24)
TASKS = {
    "Detect": {},
    "Segment": {"nm": 8, "npr": 16},
    "Pose": {"kpt_shape": (3, 3)},
    "OBB": {},
    "Segment26": {"nm": 8, "npr": 16},
    "Pose26": {"kpt_shape": (2, 2)},
    "OBB26": {},
}


def make(name):
    dual = {"reg_max": 1, "end2end": True} if name.endswith("26") else {}
    head = randomized(getattr(heads, name)(nc=3, ch=WIDTHS, **TASKS[name], **dual))
    head.stride = torch.tensor([8.0, 16.0])
    return head


def maps(height=6, width=10):
    return [torch.randn(2, c, height >> i, width >> i) for i, c in enumerate(WIDTHS)]


def compare(label, plain, fused=None, is_recognised=True):
    fused = fused or agrikern.accelerate(copy.deepcopy(plain))
    for x in (maps(), maps(), maps(4, 2)):
        with torch.set_grad_enabled(plain.training), kernels_run() as ran:
            ours, structure = tree_flatten(fused(list(x)))
            theirs, expected = tree_flatten(plain(list(x)))
        assert structure == expected, (label, structure, expected)
        for a, b in zip(ours, theirs, strict=True):
            assert (a.shape, a.dtype, a.requires_grad) == (b.shape, b.dtype, b.requires_grad), label
            assert a.is_contiguous() == b.is_contiguous(), label
            assert error(a, b) < 1e-4, (label, error(a, b))
        if not plain.training:
            assert ("anchor_free" in ran) == is_recognised, (label, agrikern.explain(fused).skipped)
    if plain.training:
        report = agrikern.explain(fused)
        assert report.accelerated.get("") == "head", (label, report.skipped)
    return ran


torch.manual_seed(0)
for name in sys.argv[1:] or [name for name in TASKS if hasattr(heads, name)]:
    head = make(name)
    compare(f"{name} in training", head.train())
    both = compare(name, head.eval())
    if name.endswith("26"):
        head.max_det = 20
        for end_to_end in (False, True):
            head.end2end = end_to_end
            pruned = copy.deepcopy(head)
            pruned.fuse()
            one = compare(f"{name} frozen, {end_to_end=}", pruned, agrikern.freeze(head))
            assert one.count("conv") < both.count("conv")
        compare(f"{name} end to end", head)
        head.agnostic_nms = True
        compare(f"{name} with one class a cell", head)


class Shifted(modules.Detect):
    """Reads the grid that its base class caches."""

    def forward(self, x):
        decoded, raw = super().forward(x)
        return decoded + self.anchors[0], raw


shifted = randomized(Shifted(nc=3, ch=WIDTHS)).eval()
shifted.stride = torch.tensor([8.0, 16.0])
compare("a subclass", shifted, is_recognised=False)
print("all held")
