"""The main job without Ray: torchrun has started the workers, and the first one is the driver too."""

import os
import signal
import threading

from aios_ray.cluster.session import Session
from aios_ray.errors import UsageError
from aios_ray.job import Job
from aios_ray.pipeline.attempts import Ready, attempt, check_fit
from aios_ray.pipeline.train import Trained, train
from aios_ray.runs.assignment import Assignment


def is_launcher() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def train_here(job: Job, restart: bool) -> Trained | None:
    """Only the first worker gets the result."""
    from aios_ray.training.elastic import under_torchrun
    from aios_ray.training.meter import gpu_bytes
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
            if assignment := from_first(None):
                assignment.check_storage()
                signalled = threading.Event()
                for number in (signal.SIGINT, signal.SIGTERM):
                    signal.signal(number, lambda *_: signalled.set())
                work(assignment, group, signalled.is_set)
            return None
        handed_out: list[Assignment] = []

        def run_here(assignment: Assignment) -> None:
            handed_out.append(assignment)
            from_first(assignment)
            work(assignment, group)

        def launch(ready: Ready, _session: Session) -> None:
            on_gpus = group.device.type == "cuda"
            if on_gpus:
                check_fit(ready, gpu_bytes(group.device))
            attempt(ready, size, "GPU" if on_gpus else "CPU", run_here)

        with Session("direct" if job.data.executor == "auto" else job.data.executor) as session:
            # torchrun's own restarts run the same command again, and must resume.
            trained = train(job, session, restart and not launched.restarted, launch)
        if not handed_out:
            from_first(None)
        return trained
