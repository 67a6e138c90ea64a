"""How a stage hands out independent tasks without knowing where they run. `executors/` decides that."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar, runtime_checkable

Item = TypeVar("Item")
Result = TypeVar("Result")

Stage = Literal["tokenize", "blocks", "plan"]
"""What the tasks do: make or read shards, convert raw files to blocks, or pack a plan's windows."""

GC_THRESHOLD = 100_000
"""For `gc.set_threshold`. A piece is many small objects without cycles, which the default rescans often."""

_ONE_THREAD = {
    "FASTOKENS_BPE_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
"""The environment of a worker, which has one core. Libraries would start a thread for each of the node's."""

FEWER_PAGE_FAULTS = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"
    f":glibc.malloc.mmap_threshold={32 << 20}:glibc.malloc.trim_threshold={256 << 20}"
}
"""Has glibc ask for transparent huge pages, and keep a task's buffers for the next task."""


@runtime_checkable
class Preloading(Protocol):
    """A task's function that can load what it needs before it has an item."""

    def preload(self) -> None:
        """Load what the calls will share. A pool forks its workers afterwards, so start no thread."""


class TaskRunner(Protocol):
    def run(
        self, function: Callable[[Item], Result], items: Sequence[Item], seconds: float, stage: Stage
    ) -> Iterator[tuple[int, Result]]:
        """Yield `(position, function(items[position]))` for every item, in any order.

        `seconds` estimates the whole work on one core. The function, the items and the results must be
        small and picklable, and a call must be safe to repeat. An `AiosError` reaches the caller as it is.
        The call may start workers, but they get no item until the first result is asked for.
        """

    def runs_in_process(self, tasks: int, seconds: float, stage: Stage) -> bool:
        """Tell whether `run` would call the function in this process, for a stage that can then stream."""


class InProcess:
    """The task runner that calls the function on one item after another."""

    def run(
        self, function: Callable[[Item], Result], items: Sequence[Item], seconds: float, stage: Stage
    ) -> Iterator[tuple[int, Result]]:
        if isinstance(function, Preloading):
            function.preload()
        return enumerate(map(function, items))

    def runs_in_process(self, tasks: int, seconds: float, stage: Stage) -> bool:
        return True


IN_PROCESS = InProcess()


@dataclass(frozen=True)
class GatedRunner:
    """A task runner that starts the workers of `runner`, and gives them work once `wait` has returned."""

    runner: TaskRunner
    wait: Callable[[], object]

    def run(
        self, function: Callable[[Item], Result], items: Sequence[Item], seconds: float, stage: Stage
    ) -> Iterator[tuple[int, Result]]:
        results = self.runner.run(function, items, seconds, stage)
        self.wait()
        return results

    def runs_in_process(self, tasks: int, seconds: float, stage: Stage) -> bool:
        return self.runner.runs_in_process(tasks, seconds, stage)


def worker_environment() -> dict[str, str]:
    """Return the environment for a new process that tokenizes, or loads a tokenizer, on one core."""
    return {**FEWER_PAGE_FAULTS, **os.environ, **_ONE_THREAD}


def set_up_worker() -> None:
    """Set up a process that exists to run tasks, and has one core for it."""
    for name, value in _ONE_THREAD.items():
        os.environ.setdefault(name, value)
    gc.set_threshold(10 * GC_THRESHOLD)  # Most pieces then come and go without a collection.
