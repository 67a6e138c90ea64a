"""`aios train`."""

import typer

from aios_ray.cli import common

app = typer.Typer()


@app.command()
def train(
    job_file: common.JobFile,
    overrides: common.Overrides = None,
    restart: common.Restart = False,
    no_auto_preprocess: common.NoAutoPreprocess = False,
    as_json: common.AsJson = False,
) -> None:
    """Prepare the data if need be, then fine-tune. Run it again to resume."""
    job = common.start_job(job_file, overrides, no_auto_preprocess)

    from aios_ray.executors.executor import Executor
    from aios_ray.launchers import torchrun
    from aios_ray.pipeline import train as main_job

    if torchrun.is_launcher():
        trained = torchrun.train_here(job, restart)
    else:
        with Executor(job.data.executor) as executor:
            trained = main_job.train(job, executor, restart)
    if trained:
        common.show(trained.as_json(), trained.summary(), as_json)
