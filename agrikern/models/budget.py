"""Stops building a model as soon as it passes the limits, before its memory is touched."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

MAX_PARAMETERS = 1_000_000_000
MAX_TENSORS = 50_000


class Budget(TorchFunctionMode):
    """Counts torch.empty, with which every torch.nn module allocates its parameters."""

    elements = tensors = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty:
            self.elements += func(*args, **(kwargs or {}) | {"device": "meta"}).numel()
            self.tensors += 1
            if self.elements > MAX_PARAMETERS or self.tensors > MAX_TENSORS:
                raise ValueError(
                    f"a model may have {MAX_PARAMETERS:,} parameters in {MAX_TENSORS:,} tensors at "
                    "most"
                )
        return func(*args, **(kwargs or {}))
