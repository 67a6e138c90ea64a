"""Training workers as plain processes of this machine, where Ray would only add to the wait."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import partial
from typing import Any, Self

import loky

from aios_ray import console
from aios_ray.errors import AiosError
from aios_ray.job import TrainSettings
from aios_ray.launchers import local_worker
from aios_ray.runs.worker_spec import Interruption, WorkerSpec

_SERVE = "from aios_ray.launchers.local_worker import serve; serve()"


class Machine:
    """Its processes start on entry, so that they import torch while the data is prepared."""

    def __init__(self, train: TrainSettings) -> None:
        self._train, self._cores = train, loky.cpu_count()
        # Workers may share cores: two to a core, or four in all.
        each = train.cpus_per_worker or min(0.5, self._cores / 4)
        self._cpu_room = int(self._cores / each + 1e-6)
        self._processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        self._start(min(self._train.workers, self._cpu_room))
        return self

    def __exit__(self, *_error: object) -> None:
        self._end()

    def gpus(self) -> tuple[int, int]:
        """How many there are to train on, and the bytes of one. Only torch knows, so a worker is asked."""
        if self._train.device == "cpu":
            return 0, 0
        return self._ask([partial(local_worker.find_gpus, self._train.device)])[0]

    def workers(self, gpus: int, at_least: int) -> int:
        wanted, room = self._train.workers, gpus or self._cpu_room
        if room < at_least:
            has = console.count(gpus, "GPU") if gpus else f"no GPU in use, and the cores for {room}"
            raise AiosError(
                f"This machine cannot run {console.count(wanted, 'worker')}: it has {has}. "
                "Lower train.workers, or set RAY_ADDRESS to use a cluster."
            )
        if room < wanted:
            console.warn(f"only {room} of {wanted} workers can be had, so the run goes on with {room}.")
        return min(wanted, room)

    def run_attempt(self, worker_spec: WorkerSpec, workers: int, kind: str) -> None:
        """Return when the workers do. The first failure is the cause, and ends them all."""
        threads = max(1, int(self._train.cpus_per_worker or self._cores / workers))
        with tempfile.TemporaryDirectory(prefix="aios-") as meeting:
            part = partial(local_worker.take_part, size=workers, kind=kind, threads=threads, meeting=meeting)
            self._ask([partial(part, worker_spec, rank) for rank in range(workers)])
            self._end()

    def _ask(self, calls: Sequence[Callable[[], Any]]) -> list[Any]:
        """One call for each of the first processes. The answers are in the order of their coming."""
        self._start(len(calls))
        with ThreadPoolExecutor(len(calls), "worker") as pool:
            try:
                asked = [pool.submit(_answer, *pair) for pair in zip(self._processes, calls, strict=False)]
                return [answer.result() for answer in as_completed(asked)]
            except BaseException:
                self._end()
                raise

    def _start(self, count: int) -> None:
        # A worker finds the very modules that the driver does, and none of the current folder's besides.
        command, env = [sys.executable, "-P", "-c", _SERVE], {"PYTHONPATH": os.pathsep.join(sys.path)}
        while len(self._processes) < count:
            self._processes.append(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | env)
            )

    def _end(self) -> None:
        for process in self._processes:
            process.kill()
        while self._processes:
            with suppress(BrokenPipeError), self._processes.pop():
                pass  # Leaving it closes its pipes, and waits.


def _answer(process: subprocess.Popen[bytes], call: Callable[[], Any]) -> Any:
    assert process.stdin and process.stdout
    try:
        pickle.dump(pickle.dumps(call), process.stdin)
        process.stdin.flush()
        answer = pickle.load(process.stdout)
    except (BrokenPipeError, EOFError, pickle.UnpicklingError):
        raise Interruption(f"A worker died ({_cause_of_death(process.wait())}).") from None
    if isinstance(answer, AiosError):
        raise answer
    return answer


def _cause_of_death(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    usual = {"Killed": ", as for lack of memory", "Aborted": ", as when NCCL fails or times out"}
    name = signal.strsignal(-status) or f"signal {-status}"
    return name.lower() + usual.get(name, "")
