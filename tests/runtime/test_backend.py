import threading

import pytest
import torch

import agrikern
from agrikern.runtime import native
from agrikern.runtime.backend import KernelError
from tests.support import error, kernels_run, randomized, run_python, use_threads


def test_backends():
    layer, x = agrikern.layers.Conv(4, 8), torch.rand(2, 4, 5, 5)
    for name, expected in [("cpu", ["conv", "norm_act"]), ("reference", []), ("gpu", [])]:
        with agrikern.use_backend(name), kernels_run() as ran:
            layer(x)
        assert ran == expected
    with pytest.raises(ValueError, match="backend must be one of"):
        agrikern.use_backend("tpu")


def test_import_is_light_and_the_environment_chooses():
    code = (
        "import sys, agrikern; from agrikern.runtime import backend, native;"
        "print(backend.current_backend(), native.level(),"
        " {'triton', 'matplotlib', 'typer', 'cuda.bindings'} & sys.modules.keys() - BEFORE)"
    )
    before = "import sys, torch; BEFORE = set(sys.modules);"
    printed = run_python("-c", before + code, AGRIKERN_BACKEND="reference", AGRIKERN_ISA="baseline")
    assert printed.split() == ["reference", "baseline", "set()"]


def test_unknown_level_is_named():
    with (
        native.use_level("avx1024"),
        pytest.raises(ValueError, match="AGRIKERN_ISA must be one of"),
    ):
        native.level()


def test_missing_native_module_warns_once_and_gives_the_right_result():
    code = """
import sys, warnings, torch
sys.modules["agrikern.runtime._cpu_baseline"] = None
import agrikern
from agrikern.runtime.machine import describe_machine
layer, x = agrikern.layers.C3(8, 8).eval(), torch.rand(1, 8, 6, 6)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    results = [layer(x), agrikern.freeze(layer)(x)]
assert all(torch.allclose(y, agrikern.restore(layer)(x), atol=1e-6) for y in results)
print(len(caught), "compiler" in str(caught[0].message), "compiler" in str(describe_machine()))
"""
    assert run_python("-c", code, AGRIKERN_STRICT="0").split() == ["1", "True", "True"]


@pytest.mark.parametrize(
    "tensor",
    [
        torch.rand(1, 4, 3, 3),
        torch.empty(1, 4, 1, 1, device="meta"),
        torch.rand(1, 4, 1, 1).double(),
    ],
    ids=["nchw", "meta", "dtype"],
)
def test_only_checked_tensors_become_pointers(tensor):
    with pytest.raises(KernelError, match="a CPU kernel needs"):
        native.view(tensor)


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_any_thread_count_is_right_and_repeats_exactly(threads):
    layer, x = (
        randomized(agrikern.layers.C3(64, 96)),
        torch.randn(2, 64, 30, 34, requires_grad=True),
    )

    def run():
        y = layer(x)
        return y, torch.autograd.grad(y.square().sum(), x)[0]

    with agrikern.use_backend("reference"):
        expected = run()
    with use_threads(threads):
        first, second = run(), run()
    assert error(first, expected) < 1e-5
    assert all(map(torch.equal, first, second))


def test_python_threads_share_a_frozen_model():
    frozen = agrikern.freeze(randomized(agrikern.layers.C3(32, 32)))
    inputs = [torch.randn(1, 32, 20 + i, 24) for i in range(4)]
    expected, errors = [frozen(x) for x in inputs], []

    def work(i):
        errors.extend(error(frozen(inputs[i]), expected[i]) for _ in range(10))

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(errors) == 40
    assert max(errors) < 1e-6
