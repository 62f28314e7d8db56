"""`benchmark` for a user's own module, and the engine behind `agrikern bench`."""

from agrikern.timing.bench import benchmark
from agrikern.timing.measurement import Measurement

__all__ = ["Measurement", "benchmark"]
