"""Keeping Ctrl-C and SIGTERM out of `ray.init`, which can deadlock when an exception interrupts it."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_WAIT_SECONDS = 15.0


@contextmanager
def postponed_signals() -> Iterator[None]:
    """Hold back SIGINT and SIGTERM until the body ends, a second signal comes, or 15 seconds pass."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    waiting: dict[int, threading.Timer] = {}

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def postpone(number: int, _frame: object) -> None:
        restore()
        waiting[number] = threading.Timer(_LONGEST_WAIT_SECONDS, os.kill, (os.getpid(), number))
        waiting[number].start()

    for number in handlers:
        signal.signal(number, postpone)
    try:
        yield
    finally:
        restore()
        for postponed, timer in waiting.items():
            timer.cancel()
            signal.raise_signal(postponed)
