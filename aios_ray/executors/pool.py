"""Running tasks on a pool of this machine's processes."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, as_completed

import loky

from aios_ray import console
from aios_ray.errors import AiosError
from aios_ray.tasks import Item, Result, set_up_worker

_IDLE_SECONDS = 10
"""After this a process without work ends, also if its parent was killed."""
_RETRIES = 3
"""How often in a row a pool may break before it has finished any task."""


def run_on_pool(
    function: Callable[[Item], Result], items: Sequence[Item], processes: int
) -> Iterator[tuple[int, Result]]:
    """Yield each item's position and result. When a process dies, a new pool takes the unfinished items."""
    unfinished, deaths = dict(enumerate(items)), 0
    while unfinished:
        # Unlike multiprocessing, loky does not run the caller's script again in each process.
        pool = loky.ProcessPoolExecutor(processes, timeout=_IDLE_SECONDS, initializer=set_up_worker)
        try:
            positions = {pool.submit(function, item): position for position, item in unfinished.items()}
            for done in as_completed(positions):
                result, deaths = done.result(), 0
                del unfinished[positions[done]]
                yield positions[done], result
        except BrokenExecutor as error:
            if (deaths := deaths + 1) > _RETRIES:
                raise AiosError(
                    f"A worker process died {deaths} times in a row, perhaps for lack of memory. Free some, "
                    "and run the command again, which keeps the finished work."
                ) from error
            if deaths > 1:  # The usual cause is memory, of which fewer processes need less.
                processes = 1 if deaths == _RETRIES else -(-processes // 2)
            console.warn(f"a worker process died. Going on with {console.count(processes, 'worker')}.")
        finally:
            pool.shutdown(kill_workers=True)
