"""Parity checks for a user's own CI, and the engine behind `agrikern verify`."""

from agrikern.testing.models import assert_parity

__all__ = ["assert_parity"]
