"""The main job without Ray: torchrun has started the workers, and the first one is the driver too."""

import os
import signal
import threading

from aios_ray.errors import UsageError
from aios_ray.executors.executor import Executor
from aios_ray.job import Job
from aios_ray.launchers.restarts import Ready, attempt, check_fit
from aios_ray.pipeline.train import Trained, train
from aios_ray.runs.worker_spec import WorkerSpec


def is_launcher() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def train_here(job: Job, restart: bool) -> Trained | None:
    """Only the first worker gets the result."""
    from aios_ray.training.meter import gpu_bytes
    from aios_ray.training.parallel.torchrun import under_torchrun
    from aios_ray.training.worker import work

    size = int(os.environ["WORLD_SIZE"])
    if job.train.workers not in (1, size) or job.train.global_batch_sequences < size:
        raise UsageError(
            f"torchrun started {size} workers, but train.workers is {job.train.workers} and "
            f"train.global_batch_sequences is {job.train.global_batch_sequences}. Make them agree."
        )
    job = job.with_train(workers=size)
    with under_torchrun(job.train.device, 60 * job.train.hang_timeout_minutes) as launched:
        group, from_first = launched.group, launched.from_first
        if group.rank > 0:
            if worker_spec := from_first(None):
                worker_spec.check_storage()
                signalled = threading.Event()
                for number in (signal.SIGINT, signal.SIGTERM):
                    signal.signal(number, lambda *_: signalled.set())
                work(worker_spec, group, signalled.is_set)
            return None
        handed_out: list[WorkerSpec] = []

        def run_here(worker_spec: WorkerSpec) -> None:
            handed_out.append(worker_spec)
            from_first(worker_spec)
            work(worker_spec, group)

        def launch(ready: Ready, _session: Executor) -> None:
            on_gpus = group.device.type == "cuda"
            if on_gpus:
                check_fit(ready, gpu_bytes(group.device))
            attempt(ready, size, "GPU" if on_gpus else "CPU", run_here)

        with Executor("direct" if job.data.executor == "auto" else job.data.executor) as session:
            # torchrun's own restarts run the same command again, and must resume.
            trained = train(job, session, restart and not launched.restarted, launch)
        if not handed_out:
            from_first(None)
        return trained
