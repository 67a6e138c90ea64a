"""Running tasks on this machine's cores, for work that is worth a few processes but not Ray's start-up."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, as_completed

import loky

from aios_ray.errors import AiosError
from aios_ray.tasks import Item, Result, settle_worker

_IDLE_SECONDS = 10
"""After this a process without work ends, also if its parent was killed."""


def run_on_processes(
    function: Callable[[Item], Result], items: Sequence[Item], processes: int
) -> Iterator[tuple[int, Result]]:
    # Unlike multiprocessing, loky does not run the caller's script again in each process.
    pool = loky.ProcessPoolExecutor(processes, timeout=_IDLE_SECONDS, initializer=settle_worker)
    try:
        positions = {pool.submit(function, item): position for position, item in enumerate(items)}
        for done in as_completed(positions):
            yield positions[done], done.result()
    except BrokenExecutor as error:
        raise AiosError(
            "A worker process died, perhaps for lack of memory. Run the command again, which keeps the "
            "finished work; data.executor=direct uses one process only."
        ) from error
    finally:
        pool.shutdown(kill_workers=True)
