"""Turns TF32 off for a check, and puts the user's settings back exactly.

cuDNN uses TF32 for some shapes only, so its error is no fair standard.

PyTorch's settings form a tree, in which an unset one inherits from its parent. Reading one gives
the inherited value, so writing that back would pin it. Going down from the root avoids this: once
its parents say "ieee", a setting that still reads otherwise holds a value of its own.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

_lock = threading.Lock()
_undo = ExitStack()
_holders = 0


@contextmanager
def full_precision() -> Iterator[None]:
    """Within a `with` block, fp32 convs and matmuls keep all their bits.

    PyTorch has these settings only for the whole process, so other threads lose TF32 meanwhile.
    Blocks may overlap in any order: the last one to end restores the settings.
    """
    global _holders
    try:
        with _lock:
            _holders += 1
            if _holders == 1:
                _turn_off()
        yield
    finally:
        with _lock:
            _holders -= 1
            if _holders == 0:
                _undo.close()


def _turn_off() -> None:
    backends: Any = torch.backends
    legacy = "highest"
    with suppress(RuntimeError):  # raised where the user has set TF32 through the newer API
        legacy = torch.get_float32_matmul_precision()
    for parent in (backends, backends.cudnn):  # cudnn's is the parent of CUDA's matmul too
        _set_ieee(parent)
    # Reading `matmul.allow_tf32`, as `torch.compile` does, raises if the two APIs disagree.
    if legacy != "highest" and backends.cuda.matmul.fp32_precision == "tf32":
        backends.cuda.matmul.allow_tf32 = False
        _undo.callback(_restore_legacy, legacy)
    for leaf in (backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul):
        _set_ieee(leaf)


def _set_ieee(owner: Any) -> None:
    before = owner.fp32_precision

    def restore() -> None:
        if owner.fp32_precision == "ieee":  # or else another thread has chosen a new value
            owner.fp32_precision = before

    if before != "ieee":
        owner.fp32_precision = "ieee"
        _undo.callback(restore)


def _restore_legacy(precision: str) -> None:
    if precision == "high":
        torch.backends.cuda.matmul.allow_tf32 = True  # unlike the call below, spares the CPU's
    else:
        torch.set_float32_matmul_precision(precision)
