"""Outcomes as JUnit XML, which CI services read."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from agrikern.testing.verify import Outcome

TAGS = {"failed": "failure", "skipped": "skipped"}
# What XML 1.0 cannot hold. Surrogates stand for the bytes of a file name that is not UTF-8.
NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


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
            ElementTree.SubElement(case, TAGS[outcome.status], message=outcome.detail)
    text = ElementTree.tostring(suite, encoding="unicode")
    text = NOT_XML.sub(lambda match: ascii(match[0])[1:-1], text)
    path.write_text(f"<?xml version='1.0' encoding='utf-8'?>\n{text}", encoding="utf-8")
