"""The studies' changes to YOLOv5 and YOLOv7, one by one, for names such as yolov5s+ghost+cbam."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from agrikern.models.grammar import ModelError


@dataclass(frozen=True)
class Change:
    """Rows go by their numbers in the unchanged model."""

    modules: Mapping[int, str] = field(default_factory=dict)
    arguments: Mapping[int, list[Any]] = field(default_factory=dict)
    extra_sources: Mapping[int, int] = field(default_factory=dict)
    # A module and its arguments, in a new row. The old row's readers read the new one.
    after: Mapping[int, tuple[str, list[Any]]] = field(default_factory=dict)
    keys: Mapping[str, Any] = field(default_factory=dict)  # of the YAML


SIOU = Change(keys={"box_loss": "siou"})
# They are applied in this order, so a last stage of BoT3 or C3HB stays in a Ghost model.
CHANGES = {
    "yolov5": {
        "ghost": Change(
            modules=dict.fromkeys((1, 3, 5, 7, 10, 14, 18, 21), "GhostConv")
            | dict.fromkeys((2, 4, 6, 8, 13, 17, 20, 23), "C3Ghost"),
            arguments={13: [512], 17: [256], 20: [512], 23: [1024]},
        ),
        "cbam": Change(after={9: ("CBAM", [1024])}),
        "bifpn": Change(
            modules=dict.fromkeys((12, 16), "BiFPN_Concat2")
            | dict.fromkeys((19, 22), "BiFPN_Concat3"),
            extra_sources={19: 6, 22: 9},
        ),
        "bot": Change(modules={8: "BoT3"}, arguments={8: [1024, 0.5, 1, 20, 20, "relative"]}),
        "simsppf": Change(modules={9: "SimSPPF"}),
        "siou": SIOU,
        "se": Change(after={9: ("SE", [1024])}),
        "simam": Change(after={9: ("SimAM", [1024])}),
        "c3hb": Change(modules={8: "C3HB"}),
        "cca": Change(after={23: ("CrissCrossAttention", [1024])}),
    },
    "yolov7": {
        "nam": Change(modules=dict.fromkeys((11, 24, 37, 50), "CNAM"), after={51: ("NAM", [512])}),
        "sac": Change(modules=dict.fromkeys((15, 28, 41), "SAConv2d")),
        "evc": Change(after={53: ("EVCBlock", [256])}),
        "siou": SIOU,
    },
}


def with_changes(config: dict[str, Any], family: str, names: Sequence[str]) -> dict[str, Any]:
    """`config` is the bundled YAML of that family."""
    if family not in CHANGES:
        raise ModelError(f"changes are added to yolov5n to yolov5x and to yolov7, not to {family}")
    known = CHANGES[family]
    for name in names:
        if name not in known:
            raise ModelError(f"{family}'s changes are {', '.join(known)}, got {name!r}")
    if {"bot", "c3hb"} <= set(names):
        raise ModelError("bot and c3hb both replace the last stage; choose one")

    # Each of the model's rows, followed by those that are added after it.
    groups = [[list(row)] for row in config["backbone"] + config["head"]]
    for change in (change for name, change in known.items() if name in names):
        config = config | dict(change.keys)
        for index, module in change.modules.items():
            groups[index][0][2] = module
        for index, arguments in change.arguments.items():
            groups[index][0][3] = list(arguments)
        for index, source in change.extra_sources.items():
            groups[index][0][0] = [*groups[index][0][0], source]
        for index, (module, arguments) in change.after.items():
            groups[index].append([-1, 1, module, list(arguments)])

    starts = [0, *accumulate(map(len, groups))]

    def renumbered(source: Any, index: int) -> Any:
        if isinstance(source, list):
            return [renumbered(one, index) for one in source]
        if source >= 0:
            return starts[source + 1] - 1
        return starts[index + source + 1] - 1 - starts[index]

    for index, (row, *_) in enumerate(groups):
        row[0] = renumbered(row[0], index)
    rows = [row for group in groups for row in group]
    border = starts[len(config["backbone"])]
    return config | {"backbone": rows[:border], "head": rows[border:]}
