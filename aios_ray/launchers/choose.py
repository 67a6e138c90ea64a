"""Choosing the launcher from how the command was started."""

from aios_ray.executors.executor import Executor
from aios_ray.job import Job
from aios_ray.launchers import torchrun
from aios_ray.launchers.local import LocalLauncher
from aios_ray.launchers.protocol import Launcher
from aios_ray.launchers.ray_train import RayTrainLauncher


def choose_launcher(job: Job, executor: Executor) -> Launcher:
    if torchrun.started_this_process():
        return torchrun.TorchrunLauncher(job)
    if executor.has_cluster:
        return RayTrainLauncher(job, executor)
    return LocalLauncher(job)
