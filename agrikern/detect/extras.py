"""The optional dependencies, and the message for one that is missing."""

from importlib.util import find_spec

MODULES = {
    "detect": ("PIL", "matplotlib", "faster_coco_eval"),
    "export": ("onnx", "onnxscript", "onnxruntime"),
    "video": ("av",),
}


def need_extra(extra: str, *modules: str) -> None:
    """Without `modules`, all of the extra's are needed."""
    for module in modules or MODULES[extra]:
        if not find_spec(module):
            raise ValueError(f"this needs {module}: pip install 'agrikern[{extra}]'")
