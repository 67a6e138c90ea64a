"""Choosing the launcher, and this process's role, from how the command was started."""

from collections.abc import Iterator
from contextlib import contextmanager

from aios_ray.executors.executor import Executor
from aios_ray.job import Job
from aios_ray.launchers import torchrun
from aios_ray.launchers.local import LocalLauncher
from aios_ray.launchers.protocol import Launcher
from aios_ray.launchers.ray_train import RayTrainLauncher
from aios_ray.tasks import TaskRunner


def work_if_follower(job: Job) -> bool:
    """Be a plain worker if the command was started on every rank and this is not rank 0. Tell if so."""
    if is_follower := torchrun.is_follower():
        torchrun.follow_driver(job)
    return is_follower


@contextmanager
def open_launcher(job: Job) -> Iterator[tuple[Launcher, TaskRunner]]:
    """Give the driver its launcher, and the runner of its tasks. On a cluster the two share a connection."""
    under_torchrun = torchrun.started_this_process()
    with Executor(job.data.executor, use_cluster=not under_torchrun) as executor:
        launcher: Launcher
        if under_torchrun:
            launcher = torchrun.TorchrunLauncher(job)
        elif executor.has_cluster:
            launcher = RayTrainLauncher(job, executor)
        else:
            launcher = LocalLauncher(job)
        with launcher:
            yield launcher, executor
