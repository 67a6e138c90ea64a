"""How a stage hands out independent work without knowing whether Ray runs it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class RunTasks(Protocol):
    def __call__(
        self, function: Callable[[Item], Result], items: Sequence[Item], seconds: float
    ) -> Iterator[tuple[int, Result]]:
        """Yield `(position, function(items[position]))` for every item, in any order.

        `seconds` estimates the whole work on one core. The function, the items and the results must be
        small and picklable, and a call must be safe to repeat. An `AiosError` reaches the caller as it is.
        """


def run_directly(
    function: Callable[[Item], Result], items: Sequence[Item], seconds: float
) -> Iterator[tuple[int, Result]]:
    return enumerate(map(function, items))
