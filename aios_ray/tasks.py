"""How a stage hands out independent work without knowing whether Ray runs it."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

RARE_COLLECTION = 100_000
"""For `gc.set_threshold`. A piece is many small objects without cycles, which the default rescans often."""


class RunTasks(Protocol):
    def __call__(
        self, function: Callable[[Item], Result], items: Sequence[Item], seconds: float
    ) -> Iterator[tuple[int, Result]]:
        """Yield `(position, function(items[position]))` for every item, in any order.

        `seconds` estimates the whole work on one core. The function, the items and the results must be
        small and picklable, and a call must be safe to repeat. An `AiosError` reaches the caller as it is.
        The call may start workers, but they get no item until the first result is asked for.
        """


def run_directly(
    function: Callable[[Item], Result], items: Sequence[Item], seconds: float
) -> Iterator[tuple[int, Result]]:
    return enumerate(map(function, items))


def after(condition: Callable[[], object], run_tasks: RunTasks) -> RunTasks:
    """`run_tasks`, which waits for `condition` once its workers are there, and before it gives them work."""

    def run(
        function: Callable[[Item], Result], items: Sequence[Item], seconds: float
    ) -> Iterator[tuple[int, Result]]:
        results = run_tasks(function, items, seconds)
        condition()
        return results

    return run


def settle_worker() -> None:
    """Set up a process that exists to run tasks, and has one core for it."""
    os.environ.setdefault("RAYON_NUM_THREADS", "1")  # Tokenizers would start a thread for each of the node's.
    gc.set_threshold(RARE_COLLECTION)
