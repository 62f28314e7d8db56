"""Puts fused kernels into models that we did not build."""

from agrikern.swap.attach import accelerate, restore
from agrikern.swap.explain import explain
from agrikern.swap.explanation import Explanation
from agrikern.swap.freeze import Frozen, freeze

__all__ = ["Explanation", "Frozen", "accelerate", "explain", "freeze", "restore"]
