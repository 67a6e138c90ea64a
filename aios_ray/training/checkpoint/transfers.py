"""Reading or writing a few files at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

THREADS = 4

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_parallel(transfer: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield each item's result in order, with at most `THREADS` of them begun and not yet taken.

    `Executor.map` would begin them all: every file would pile up in memory, and a process that has failed
    could not exit before the last.
    """
    with ThreadPoolExecutor(THREADS, "checkpoint") as pool:
        begun: deque[Future[Result]] = deque()
        for item in items:
            begun.append(pool.submit(transfer, item))
            if len(begun) == THREADS:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
