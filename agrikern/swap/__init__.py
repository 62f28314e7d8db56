"""Puts fused kernels into models that we did not build."""

from agrikern.swap.attach import accelerate, restore
from agrikern.swap.explain import Explanation, explain
from agrikern.swap.freeze import Frozen, freeze

__all__ = ["Explanation", "Frozen", "accelerate", "explain", "freeze", "restore"]
