"""Outcomes as JUnit XML, which CI services read."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from agrikern.testing.verify import Outcome

TAGS = {"failed": "failure", "skipped": "skipped"}
NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]")


def write_junit(outcomes: Sequence[Outcome], path: Path) -> None:
    statuses = [outcome.status for outcome in outcomes]
    counts = {
        "tests": len(statuses),
        "failures": statuses.count("failed"),
        "skipped": statuses.count("skipped"),
    }
    suite = ElementTree.Element(
        "testsuite", {key: str(n) for key, n in counts.items()}, name="agrikern"
    )
    for outcome in outcomes:
        names = {
            "classname": outcome.case,
            "name": outcome.variant,
            "time": f"{outcome.seconds:.3f}",
        }
        case = ElementTree.SubElement(suite, "testcase", names)
        if outcome.status in TAGS:
            ElementTree.SubElement(
                case, TAGS[outcome.status], message=NOT_XML.sub(" ", outcome.detail)
            )
    ElementTree.ElementTree(suite).write(path, encoding="utf-8", xml_declaration=True)
