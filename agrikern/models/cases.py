"""Whole detectors: each named one on a small non-square image, and the headline ones at 640²."""

from functools import partial

from agrikern.models.catalog import create
from agrikern.parity.case import Case

TIMED = ("yolov5s", "yolov7", "yolov5s-obstacle", "yolov5s-leaf", "yolov5s-flower", "yolov7-wheat")
CHECKED = (*TIMED, "yolov7-tiny")

CASES = [Case(name, partial(create, name), [(2, 3, 96, 128)]) for name in CHECKED]
CASES += [
    Case(f"{name}-640", partial(create, name), [(1, 3, 640, 640)], timed=True) for name in TIMED
]
