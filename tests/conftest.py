import gc
import sys

import pytest
import torch

from agrikern import cli
from agrikern.runtime import backend, native


def pytest_collection_modifyitems(items):
    """The tests that take minutes start first."""
    items.sort(key=lambda item: item.path.name != "test_offline.py")


def pytest_collection_finish():
    """Otherwise a fifth of the time goes to searching PyTorch's own objects for cycles."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _strict_and_seeded():
    """A missing kernel is an error, and memory that a kernel forgets to write reads as NaN."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)  # also fills torch.empty with NaN
    with backend.strict():
        yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=native.levels())
def level(request):
    with native.use_level(request.param):
        yield request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `agrikern LINE` in a temporary folder. Gives its exit code, output and errors."""

    def run(line):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["agrikern", *line.split()])
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        return exit_.value.code, *capsys.readouterr()

    return run
