"""Starting workers until the run is finished: on a Ray cluster, or on this machine."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from aios_ray import console
from aios_ray.cache.format.shard import DamagedShard
from aios_ray.cache.read.dataset import Dataset
from aios_ray.errors import AiosError
from aios_ray.executors.executor import Executor
from aios_ray.job import Job, TrainSettings
from aios_ray.launchers.local import Machine
from aios_ray.launchers.monitor import Stopped, Watch
from aios_ray.pipeline.prepare import mend
from aios_ray.runs import checkpoints
from aios_ray.runs.base_model import ModelShape
from aios_ray.runs.history import read_history
from aios_ray.runs.memory import fit
from aios_ray.runs.metrics import WorkerProgress
from aios_ray.runs.run import MEMORY_LIMIT, PROGRESS, Run
from aios_ray.runs.worker_spec import Interruption, StorageUnreachable, WorkerSpec, is_transient
from aios_ray.storage import StorageError
from aios_ray.storage.lease import Ticket

NVIDIA_DRIVER = Path("/dev/nvidiactl")


@dataclass(frozen=True)
class Ready:
    """A run that is pinned and laid out, in the hands of its one writer."""

    job: Job
    run: Run
    ticket: Ticket
    steps: int
    shape: ModelShape
    dataset: Dataset


class Placed(NamedTuple):
    """The workers of one attempt."""

    workers: int
    device: str
    launch: Callable[[WorkerSpec], None]


class GaveUp(AiosError):
    names_the_log = True


Launch = Callable[[Ready, Executor], None]


@contextmanager
def launcher(job: Job, session: Executor) -> Iterator[Launch]:
    """Ray Train where there is a cluster, and otherwise plain processes, which get ready meanwhile."""
    if session.embedded:
        with Machine(job.train) as machine:
            yield partial(_on_machine, machine)
    else:
        yield _on_cluster


def _on_machine(machine: Machine, ready: Ready, session: Executor) -> None:
    _, gpu_bytes = machine.gpus()
    fewest = check_fit(ready, gpu_bytes) if gpu_bytes else 1

    def place(resuming: bool) -> Placed:
        gpus, _ = machine.gpus()
        workers = machine.workers(gpus, _at_least(ready.job.train, fewest, resuming))
        launch = partial(machine.run_attempt, workers=workers, kind="cuda" if gpus else "cpu")
        return Placed(workers, "GPU" if gpus else "CPU", launch)

    _with_restarts(ready, session, place)


def _on_cluster(ready: Ready, session: Executor) -> None:
    """On as many workers as can be had."""
    session.start()
    from aios_ray.launchers import capacity

    train, fewest = ready.job.train, 1
    if capacity.may_use_gpus(train):
        fewest = check_fit(ready, capacity.gpu_bytes())
    demand = capacity.demand_of(train)

    def place(resuming: bool) -> Placed:
        workers = capacity.wait_for_workers(demand, train, _at_least(train, fewest, resuming), resuming)
        from aios_ray.launchers.ray_train import run_attempt  # Takes seconds, which a refusal is spared.

        launch = partial(run_attempt, demand=demand, workers=workers)
        return Placed(workers, "GPU" if demand.gpu else "CPU", launch)

    _with_restarts(ready, session, place)


def check_fit(ready: Ready, found_bytes: int | None) -> int:
    """That the model fits on a GPU. Returns the fewest workers that it fits on."""
    work = fit.on_gpus(ready.shape, ready.job, ready.dataset.max_seq_length, ready.steps, found_bytes)
    fit.check_fit(work)
    return fit.fewest_workers(work)


def _at_least(train: TrainSettings, fewest: int, resuming: bool) -> int:
    return train.min_workers or (fewest if resuming else train.workers)


def _with_restarts(ready: Ready, session: Executor, place: Callable[[bool], Placed]) -> None:
    """Restart after whatever a restart may cure. `place` is told whether the run has begun."""
    job, train = ready.job, ready.job.train
    restarting, repaired, in_vain = False, False, 0
    while True:
        saved, limit = _newest_checkpoint(ready), ready.run.storage.find(ready.run.key(MEMORY_LIMIT))
        try:
            return attempt(ready, *place(restarting or saved > 0))
        except fit.OutOfMemory:
            # Ray has killed a worker for its memory, or the worker has found nothing left to lower.
            if not (stepped_down := _step_down(ready)):
                raise
            console.warn(f"{stepped_down} Restarting from the last checkpoint.")
        except DamagedShard as damage:
            if repaired and _newest_checkpoint(ready) == saved:
                raise
            repaired = True
            mend(job, ready.dataset.key, session, damage)
        except (Interruption, StorageError) as interruption:
            if isinstance(interruption, StorageError) and not is_transient(interruption):
                raise
            if isinstance(interruption, StorageUnreachable) and not restarting:
                raise
            in_vain = in_vain + 1 if _newest_checkpoint(ready) == saved else 1
            if ready.run.storage.find(ready.run.key(MEMORY_LIMIT)) != limit:
                in_vain = 0  # The other workers may have reported only that they lost this one.
            if in_vain > train.max_restarts:
                raise GaveUp(
                    f"{interruption} Giving up after {console.count(train.max_restarts, 'restart')} "
                    "(train.max_restarts). Run the same command again to resume."
                ) from interruption
            console.warn(f"{interruption} Restarting from the last checkpoint.")
        restarting = True


def _step_down(ready: Ready) -> fit.SteppedDown | None:
    last, progress = read_history(ready.run).attempts[-1], ready.run.read(PROGRESS, WorkerProgress)
    if not progress or progress.attempt != last.id:
        return None
    return fit.step_down(ready.run, ready.job, last.workers, last.device == "GPU", progress)


def attempt(ready: Ready, workers: int, device: str, launch: Callable[[WorkerSpec], None]) -> None:
    """One life of the workers. Returns only if the run is finished, and no signal has come."""
    if device == "CPU" and ready.job.train.device == "auto":
        _check_not_fallen_back(ready.run)
    console.note(
        f"Training {console.count(ready.steps, 'step')} on {console.count(workers, f'{device} worker')} "
        f"({ready.job.train.strategy})."
    )
    watch = Watch(ready.job, ready.ticket, ready.steps, workers, device)
    with watch.watching() as worker_spec:
        launch(worker_spec)
    if watch.signal:
        saved = _newest_checkpoint(ready)
        state = f"Step {saved:,} of {ready.steps:,} is saved." if saved else "No step is saved."
        raise Stopped(f"Stopped. {state} Run the same command again to go on.", watch.signal)
    if watch.attempt.ended != "finished":
        raise Interruption("A worker was told to leave, so the workers saved a checkpoint and stopped.")


def _check_not_fallen_back(run: Run) -> None:
    """After a fault of its driver a GPU is simply not found, and the run would crawl on in fp32."""
    if any(earlier.device == "GPU" for earlier in read_history(run).attempts[-1:]):
        raise AiosError(
            f"The run {run.name} was training on GPUs, and now there are none. Run the same command "
            "when they are back, or add train.device=cpu to go on without."
        )
    if NVIDIA_DRIVER.exists() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        console.warn(
            "this machine has NVIDIA's driver, but no GPU can be used. Check that torch is a CUDA build, and "
            "that `nvidia-smi` shows its CUDA version or a later one. To use CPUs, set train.device=cpu."
        )


def _newest_checkpoint(ready: Ready) -> int:
    """Waits out an outage: a storage that has just failed the workers is probably still away."""
    deadline, pause = time.monotonic() + 60 * ready.job.train.hang_timeout_minutes, 1
    while True:
        try:
            return max(checkpoints.kept_steps(ready.run), default=0)
        except StorageError as error:
            if not is_transient(error) or time.monotonic() > deadline:
                raise
            console.warn(f"{error} Trying again in {pause} s.")
            time.sleep(pause)
            pause = min(2 * pause, 60)
