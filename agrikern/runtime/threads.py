"""Runs our own checks apart from the caller's thread-local state."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from typing import TypeVar

T = TypeVar("T")


def in_fresh_thread(function: Callable[[], T]) -> T:
    """Runs a function clear of the caller's grad mode, autocast, checkpointing and backend."""
    with ThreadPoolExecutor(max_workers=1) as pool:
        return pool.submit(Context().run, function).result()
