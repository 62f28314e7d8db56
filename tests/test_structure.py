import ast
import re

from tests.support import ROOT

ORDER = "runtime parity ops program recognize swap layers models testing timing detect cli".split()  # noqa: SIM905


def test_imports_go_one_way():
    upward = []
    for rank, package in enumerate(ORDER):
        for path in (ROOT / "agrikern" / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("agrikern"):
                    used = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                    upward += [(path.name, name) for name in used if ORDER.index(name) > rank]
    assert not upward


def test_benchmarks_import_nothing_from_the_tests():
    """By text, since some hold the source of a subprocess."""
    importing = re.compile(r"^\s*(from|import) tests\b", re.MULTILINE)
    assert not [p.name for p in (ROOT / "bench").glob("*.py") if importing.search(p.read_text())]
