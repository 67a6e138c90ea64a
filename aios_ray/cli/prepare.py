"""`aios prepare`."""

import typer

from aios_ray.cli import common

app = typer.Typer()


@app.command()
def prepare(
    job_file: common.JobFile,
    overrides: common.Overrides = None,
    no_auto_preprocess: common.NoAutoPreprocess = False,
    as_json: common.AsJson = False,
) -> None:
    """Tokenize a job's data into the cache, unless it is there."""
    from aios_ray.cluster.session import Session
    from aios_ray.job import load_job
    from aios_ray.pipeline.prepare import prepare

    job = load_job(job_file, common.with_flags(overrides, no_auto_preprocess))
    common.divert_chatter()
    with Session(job.data.executor) as session:
        prepared = prepare(job, session)
    common.show(prepared.result(), prepared.summary(), as_json)
