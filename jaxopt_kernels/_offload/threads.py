"""Keeps work that holds a directory's locks off the thread on which signal handlers run."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import TypeVar

T = TypeVar("T")


def beside_signals(work: Callable[[Callable[[], None]], T]) -> T:
    """Runs `work` on another thread, and waits for it.

    Python runs a signal's handler on the main thread, in the middle of whatever that is doing. A
    handler that saves a checkpoint would wait for ever for a lock that its own thread holds.

    `work` gets a function to call now and then, which raises once the wait has been interrupted.
    """
    result: Future[T] = Future()
    abandoned = threading.Event()

    def check_wanted() -> None:
        if abandoned.is_set():
            raise CancelledError

    def run() -> None:
        try:
            result.set_result(work(check_wanted))
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=run)
    try:
        thread.start()
    except RuntimeError:  # Some versions of Python start no threads for an `atexit` function.
        return work(check_wanted)
    try:
        # With a timeout, since a signal that lands on another thread does not end a wait.
        while not result.done():
            with contextlib.suppress(TimeoutError):
                result.exception(timeout=0.05)
        return result.result()
    finally:
        abandoned.set()
        thread.join()
