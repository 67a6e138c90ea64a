"""The main job: prepare the data, pin the run, train, and report."""

import time
from functools import partial

from aios_ray import console
from aios_ray.executors.executor import Executor
from aios_ray.job import Job
from aios_ray.launchers import torchrun
from aios_ray.launchers.choose import choose_launcher
from aios_ray.launchers.protocol import Launcher
from aios_ray.launchers.restarts import run_with_restarts
from aios_ray.pipeline import recovery
from aios_ray.pipeline.prepare import prepare
from aios_ray.pipeline.run_setup import open_run, set_up_run
from aios_ray.pipeline.trained import Trained
from aios_ray.runs.run_spec import check_dataset, resolve_model
from aios_ray.tasks import TaskRunner


def train(job: Job, restart: bool = False) -> Trained | None:
    """Do what `aios train` does. Under torchrun every rank calls this, and only rank 0 gets the result."""
    if torchrun.is_follower():
        torchrun.follow_driver(job)
        return None
    with (
        Executor(job.data.executor, use_cluster=not torchrun.started_this_process()) as executor,
        choose_launcher(job, executor) as launcher,
    ):
        return drive(launcher, executor, restart and not launcher.driver_was_restarted)


def drive(launcher: Launcher, runner: TaskRunner, restart: bool = False) -> Trained:
    """Be the driver of the launcher's job: start its run, resume it, or return it if it is finished."""
    job, started = launcher.job, time.monotonic()
    run = open_run(job, restart)
    if not restart and (finished := recovery.finished_run(job, run, runner)):
        return finished

    with run.writing() as lease:
        launcher.warm_up()
        run_spec = recovery.spec_to_resume(run, restart)

        # A job that differs from its run's spec is refused before anything is tokenized.
        model = resolve_model(job, run, run_spec)
        check_key = partial(check_dataset, run, run_spec, job) if run_spec else None
        prepared = prepare(job, runner, check_key)
        console.note(prepared.summary())
        ready = set_up_run(job, run, run_spec, model, prepared, lease.ticket, runner)

        with recovery.reporting_afterwards(run, lease, prepared.dataset, is_new=run_spec is None):
            if not run.is_finished():
                repair = partial(recovery.repair_dataset, job, prepared.dataset.key, runner)
                run_with_restarts(launcher, ready, repair)
    return Trained(run, prepared.dataset.key, ready.steps, time.monotonic() - started)
