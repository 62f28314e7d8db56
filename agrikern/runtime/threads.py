"""Runs our own checks apart from the caller's thread-local state."""

from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context
from threading import Thread
from typing import TypeVar

T = TypeVar("T")


def in_fresh_thread(function: Callable[[], T]) -> T:
    """Runs a function clear of the caller's grad mode, autocast, checkpointing and backend."""
    outcome = Future[T]()

    def work() -> None:
        try:
            outcome.set_result(Context().run(function))
        except BaseException as error:
            outcome.set_exception(error)

    # Not an executor, which takes no work once the main thread has ended.
    Thread(target=work).start()
    try:
        return outcome.result()
    finally:
        outcome = Future[T]()  # an error's traceback would hold the caller's frames in a cycle
