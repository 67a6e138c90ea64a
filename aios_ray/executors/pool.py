"""Running tasks on a pool of this machine's processes."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager

from aios_ray import console
from aios_ray.errors import AiosError
from aios_ray.executors.fork_server import ProcessPool, WorkerDied
from aios_ray.tasks import Item, Result

_RETRIES = 3
"""How often in a row a pool may break before it has finished any task."""


@contextmanager
def running_on_pool(
    function: Callable[[Item], Result], items: Sequence[Item], processes: int
) -> Iterator[Iterator[tuple[int, Result]]]:
    """Start the processes, and give an iterator of each item's position and result.

    The processes get no item until the first result is asked for, and end after the last.
    """
    workers = ProcessPool(function, processes)
    with closing(workers), closing(_run_with_retries(function, items, workers, processes)) as results:
        yield results


def _run_with_retries(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    workers: ProcessPool[Item, Result],
    processes: int,
) -> Generator[tuple[int, Result], None, None]:
    """Run the items on `workers`. When a process dies, new workers take the unfinished items."""
    unfinished, deaths = dict(enumerate(items)), 0
    while True:
        threads = ThreadPoolExecutor(processes)
        try:
            positions = {threads.submit(workers.call, item): n for n, item in unfinished.items()}
            for done in as_completed(positions):
                result, deaths = done.result(), 0
                position = positions.pop(done)
                del unfinished[position]
                yield position, result
            return
        except WorkerDied as error:
            if (deaths := deaths + 1) > _RETRIES:
                raise AiosError(
                    f"A worker process died {deaths} times in a row, perhaps for lack of memory. Free some, "
                    "and run the command again, which keeps the finished work."
                ) from error
            if deaths > 1:  # The usual cause is memory, of which fewer processes need less.
                processes = 1 if deaths == _RETRIES else -(-processes // 2)
            console.warn(f"a worker process died. Going on with {console.count(processes, 'worker')}.")
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            workers.close()
        workers = ProcessPool(function, processes)
