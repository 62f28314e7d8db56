"""Operations on weights alone. A GPU has kernels for them, since there each launch counts."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from agrikern.ops.dispatch import OPS, record_choices
from agrikern.ops.operation import Operation
from agrikern.runtime.backend import needs_reference


class OnWeights(Operation):
    """It prepares the operands of the op that it is named after, and stays out of the log."""

    def gpu_kernels(self, dtype: torch.dtype) -> ModuleType | None:
        """The op's gpu.py, if that can give a result of this dtype."""
        operands = self.operands()
        first: Tensor = operands[0]
        if needs_reference(*operands) or not first.numel():
            return None
        with record_choices() as choices:
            kernels = OPS[self.name].kernels(first.new_empty(1, dtype=dtype))
        return kernels if choices and choices[-1].backend == "gpu" else None

    def run(self) -> Any:
        return (self.plan() or self.reference)(*self.operands())
