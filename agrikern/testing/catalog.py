"""Every declared case, under the name that filters match, such as op/conv/stem-6x6."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from agrikern.layers import cases as layer_cases
from agrikern.models import cases as model_cases
from agrikern.models import create, load, ultralytics_checkpoint
from agrikern.models.catalog import is_checkpoint, is_yaml
from agrikern.ops.dispatch import OPS
from agrikern.parity.case import Case
from agrikern.swap import accelerate


def all_cases() -> list[Case]:
    groups = {f"op/{name}": op.cases for name, op in OPS.items()}
    groups |= {"layer": layer_cases.CASES, "model": model_cases.CASES}
    return [replace(c, name=f"{group}/{c.name}") for group, cases in groups.items() for c in cases]


def _checkpoint(path: Path) -> Any:
    network = ultralytics_checkpoint.read(path)
    return load(path) if network is None else accelerate(network.requires_grad_())


def file_case(path: str, timed: bool) -> Case:
    """A user's checkpoint or model YAML."""
    model = create(path) if is_yaml(path) else _checkpoint(Path(path))
    side = max(int(model.stride.max()), 32)  # a classifier's is 1
    channels = getattr(model, "in_channels", None) or model.yaml.get("channels", 3)
    shape = (1, channels, 640, 640) if timed else (2, channels, 3 * side, 4 * side)
    return Case(
        f"model/{path}",
        lambda: copy.deepcopy(model),
        [shape],
        timed,
        keeps_weights=not is_yaml(path),
    )


def _matches(case: Case, text: str) -> bool:
    return fnmatchcase(f"{case.name}$", f"*{text}*")


def select(filters: Sequence[str] = (), timed: bool = False) -> list[Case]:
    """The small or the timed cases whose names contain any filter. Filters may hold *, ? and $.

    The path of a checkpoint or of a model YAML stands for that model.
    """
    if files := [text for text in filters if is_yaml(text) or is_checkpoint(text)]:
        others = [text for text in filters if text not in files]
        return [file_case(path, timed) for path in files] + (
            select(others, timed) if others else []
        )
    cases = [case for case in all_cases() if case.timed == timed]
    for text in filters:
        if not any(_matches(case, text) for case in cases):
            starts = dict.fromkeys(case.name.rpartition("/")[0] for case in cases)
            raise ValueError(f"no case matches {text!r}; names start with {', '.join(starts)}")
    return [c for c in cases if not filters or any(_matches(c, f) for f in filters)]


def groups() -> list[str]:
    """Filters that between them select each small case once, for running side by side."""
    names = [case.name for case in select()]
    return list(
        dict.fromkeys(f"{n}$" if n.startswith("model/") else n[: n.rindex("/") + 1] for n in names)
    )


def is_model(case: Case) -> bool:
    return case.name.startswith("model/")
