"""`agrikern run` beside `python`, on the same scripts."""

import os
import py_compile
import subprocess
import sys
import zipapp

import pytest

from tests.support import ROOT

SURROUNDINGS = """
import sys
print(__name__, __file__, __package__, type(__loader__), type(__builtins__), sorted(globals()))
print(sys.argv, sys.path, sys.modules["__main__"].__dict__ is globals(), "torch" in sys.modules)
"""

LATE_WORK = """
import atexit, importlib.util, os, threading
assert importlib.util.find_spec("torch")
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
import {first}
import torch
print("threads", torch.get_num_threads())

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 8, 3)
        self.bn = torch.nn.BatchNorm2d(8)
        self.act = torch.nn.SiLU()
    def forward(self, x):
        return self.act(self.bn(self.conv(x)))

model = Block()
model(torch.rand(2, 3, 8, 8))

def save(name):
    if name == "thread":
        threading.main_thread().join()
    model(torch.rand(2, 3, 8, 8))
    torch.save(model, name + ".pt")
    print(name, type(torch.load(name + ".pt", weights_only=False)))

threading.Thread(target=save, args=["thread"]).start()
atexit.register(save, "exit")
"""


@pytest.fixture
def start(tmp_path):
    def start(*arguments):
        environment = os.environ | {
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "2",
            "MKL_NUM_THREADS": "2",
        }
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )

    return start


@pytest.mark.parametrize("script", ["./tools/__main__.py", "link.py", "built.pyc", "tools.pyz"])
def test_script_sees_what_python_shows_it(start, tmp_path, script):
    source = tmp_path / "tools/__main__.py"
    source.parent.mkdir()
    source.write_text(SURROUNDINGS)
    (tmp_path / "link.py").symlink_to(source)
    py_compile.compile(source, tmp_path / "built.pyc")
    zipapp.create_archive(source.parent)
    line = [script, "--help", "--", "-x", ""]
    expected = start(*line)
    assert expected.returncode == 0
    assert start("-m", "agrikern", "run", *line).stdout == expected.stdout


@pytest.mark.parametrize(
    "ending",
    [
        "raise ValueError('mine')",
        "raise EOFError",
        "raise KeyboardInterrupt",
        "raise SystemExit('a message')",
        "import sys; sys.excepthook = lambda *_: sys.exit('hooked'); 1 / 0",
        "def (",
    ],
)
def test_script_fails_as_under_python(start, tmp_path, ending):
    (tmp_path / "train.py").write_text(ending)
    expected = start("train.py")
    result = start("-m", "agrikern", "run", "train.py")
    assert result.returncode == expected.returncode != 0
    assert result.stderr.splitlines()[-1] == expected.stderr.splitlines()[-1]


@pytest.mark.parametrize("first", ["torch.nn", "agrikern.layers"])
def test_own_thread_count_and_work_after_the_last_line(start, tmp_path, first):
    (tmp_path / "train.py").write_text(LATE_WORK.format(first=first))
    result = start("-m", "agrikern", "run", "train.py")
    assert result.stdout.splitlines() == [
        "threads 1",
        "thread <class '__main__.Block'>",
        "exit <class '__main__.Block'>",
    ]
    assert result.stderr.count("agrikern:") == result.stderr.count(" accelerated (") == 1


def test_spawned_process_finds_the_scripts_functions(start, tmp_path):
    (tmp_path / "train.py").write_text(
        "import multiprocessing\n"
        "def work(): print('worked')\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process(target=work).start()\n"
    )
    result = start("-m", "agrikern", "run", "train.py")
    assert result.stdout == "worked\n"
    assert "called no model" in result.stderr


def test_missing_script_is_a_usage_error(command):
    status, _, errors = command("run missing.py")
    assert status == 2
    assert "missing.py" in errors
