import os
import tomllib
from fnmatch import fnmatch
from pathlib import Path

from agrikern.runtime.cuda_launch import SOURCES
from tests.support import ROOT


def test_package_holds_its_data_without_links():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    patterns = project["tool"]["setuptools"]["package-data"]["*"]
    sources = list(SOURCES.iterdir())
    assert any(path.suffix == ".cu" for path in sources)
    assert all(any(fnmatch(path.name, pattern) for pattern in patterns) for path in sources)
    for folder, folders, files in os.walk(ROOT / "agrikern"):
        tracked = [name for name in folders + files if not name.endswith(".so")]
        assert not [name for name in tracked if Path(folder, name).is_symlink()]
