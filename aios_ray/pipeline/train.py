"""The main job: prepare the data, pin the run, train, and report."""

import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from aios_ray import console
from aios_ray.batching.plan import StepIndex, build_step_index
from aios_ray.batching.windows import Windows
from aios_ray.cache.build.request import DatasetRequest
from aios_ray.cache.format.manifest import full_key
from aios_ray.cache.format.shard import DamagedShard
from aios_ray.cache.read.dataset import Dataset
from aios_ray.errors import AiosError, UsageError
from aios_ray.executors.executor import Executor
from aios_ray.job import Job
from aios_ray.launchers.restarts import Launch, Ready, launcher
from aios_ray.pipeline.prepare import Prepared, fulfil, made_whole, mend, prepare, requested
from aios_ray.runs import base_model, maintenance
from aios_ray.runs.base_model import ModelOrigin
from aios_ray.runs.checkpoints import check_markers, kept_steps
from aios_ray.runs.compatibility import check_length, check_tokenizer
from aios_ray.runs.metrics import read_metrics
from aios_ray.runs.reporting.report import report
from aios_ray.runs.run import (
    COMPILE_FAILURE,
    MEMORY_LIMIT,
    METRICS,
    MODEL,
    MOVING,
    REPORT,
    RESULT,
    RUN_SPEC,
    STEP_INDEX,
    Result,
    Run,
)
from aios_ray.runs.run_spec import RunSpec, as_pinned, check_dataset, check_settings, pin_run, read_run_spec
from aios_ray.runs.worker_spec import Interruption
from aios_ray.storage import open_storage
from aios_ray.storage.lease import Ticket


@dataclass(frozen=True)
class Trained:
    run: Run
    dataset_key: str
    steps: int
    seconds: float | None
    """None if the run was finished already."""

    def as_json(self) -> dict[str, Any]:
        metrics = read_metrics(self.run) or [{}]
        return {
            "name": self.run.name,
            "status": "already_finished" if self.seconds is None else "trained",
            "model": self.run.url(MODEL),
            "metrics": self.run.url(METRICS),
            "report": self.run.url(REPORT),
            "steps": self.steps,
            "dataset_key": self.dataset_key,
            "first_loss": metrics[0].get("loss"),
            "loss": metrics[-1].get("loss"),
            "initial_eval_loss": metrics[0].get("initial_eval_loss"),
            "eval_loss": metrics[-1].get("eval_loss"),
        }

    def summary(self) -> str:
        facts, steps = self.as_json(), console.count(self.steps, "step")
        took = "was finished already" if self.seconds is None else f"finished in {self.seconds:,.0f} s"
        lines = [f"The run {self.run.name} {took}: {steps} on the dataset {self.dataset_key}."]
        for title, first, last in [
            ("Loss", "first_loss", "loss"),
            ("Held out", "initial_eval_loss", "eval_loss"),
        ]:
            if facts[first] is not None and facts[last] is not None:
                lines.append(
                    f"{title + ':':<10}{facts[first]:.4f} at the start, {facts[last]:.4f} at the end"
                )
        return "\n".join(
            [*lines, *(f"{name.title() + ':':<10}{facts[name]}" for name in ("model", "report"))]
        )


def train(job: Job, executor: Executor, restart: bool = False, launch: Launch | None = None) -> Trained:
    """Start the job's run, resume it, or return it if it is finished."""
    if job.model is None:
        raise UsageError("There is no model to train. Set model.name_or_path.")
    run, started = Run(open_storage(job.storage), job.name), time.monotonic()
    if restart and job.model.name_or_path.startswith(run.url() + "/"):
        raise UsageError("--restart would move the very model that this job starts from. Use another `name`.")
    at_rest = not restart and not run.storage.head(run.key(MOVING))
    if at_rest and (result := run.read(RESULT, Result)) and (pinned := read_run_spec(run)):
        _, request = _model_and_request(job, run, executor, pinned)
        _check_model_is_there(run)
        if _report_is_stale(run):
            _report(run, fulfil(job, request, executor).dataset)
        return Trained(run, pinned.dataset_key, result.steps, None)
    with run.writing() as lease, nullcontext(launch) if launch else launcher(job, executor) as start:
        maintenance.finish_move(run)
        pinned = None if restart else _pin_to_resume(run)
        model, request = _model_and_request(job, run, executor, pinned)
        if pinned:
            job = as_pinned(job, pinned)
        prepared = fulfil(job, request, executor)
        console.note(prepared.summary())
        dataset, shape = prepared.dataset, base_model.shape_of(model)
        layout = run.read(STEP_INDEX, StepIndex) if pinned else None
        if layout is None:
            layout = _lay_out(job, dataset, executor)
            check_length(model, shape, layout.longest_row)
            if not pinned:
                _begin(job, run, model, prepared, executor)
            run.write(STEP_INDEX, layout)
        try:
            if not run.read(RESULT, Result):
                start(Ready(job, run, lease.ticket, layout.steps, shape, dataset), executor)
        except AiosError as error:
            if not (pinned or _has_stepped_down(run, error)):
                _forget_if_untrained(run, lease.ticket)
            raise
        finally:
            if not lease.lost.is_set():
                _report(run, dataset)
    return Trained(run, dataset.key, layout.steps, time.monotonic() - started)


def _pin_to_resume(run: Run) -> RunSpec | None:
    """Return None for a new run. One that cannot resume is refused, never cleared to make room."""
    pinned = read_run_spec(run)
    if pinned is None and maintenance.holds_training(run):
        raise AiosError(
            f"{run.url(RUN_SPEC)} is missing, so the run's checkpoints cannot be matched with this job. "
            "Nothing was removed. Put back a copy. To train anew, add --restart."
        )
    if not run.storage.head(run.key(RESULT)):
        check_markers(run)
    return pinned


def _model_and_request(
    job: Job, run: Run, executor: Executor, pinned: RunSpec | None
) -> tuple[ModelOrigin, DatasetRequest | None]:
    """Both are compared with the pin, so that a refused job tokenizes nothing."""
    assert job.model
    model = base_model.resolve(job.model, pinned.model if pinned else None)
    if pinned:
        check_settings(run, pinned, job, model)
    request = requested(job, executor)
    if pinned:
        check_dataset(run, pinned, job, request.key if request else full_key(run.storage, job.data.key or ""))
    return model, request


def _lay_out(job: Job, dataset: Dataset, executor: Executor) -> StepIndex:
    def laid_out() -> StepIndex:
        layout = build_step_index(
            Windows(dataset, job.train.seed, job.train.packing), job.train, executor.run_tasks
        )
        held_out = Dataset(dataset.storage, dataset.manifest, "eval")
        longest = [int(held_out.lengths(segment).max()) for segment in held_out.segments]
        return replace(layout, longest_row=max([layout.longest_row, *longest]))

    try:
        return laid_out()
    except DamagedShard as damage:
        mend(job, dataset.key, executor, damage)
        return laid_out()


def _begin(job: Job, run: Run, model: ModelOrigin, prepared: Prepared, executor: Executor) -> None:
    """An old run is moved only now, when the new one is known to be sound."""
    dataset = prepared.dataset
    if job.data.key or job.tokenizer.name_or_path:
        check_tokenizer(model, dataset.tokenizer_folder())
    if run.storage.head(run.key(RUN_SPEC)) or maintenance.holds_training(run):
        console.note(f"The old run is now {maintenance.set_aside(run).name}.")
    maintenance.clear(run)
    pin_run(run, job, model, dataset.key)
    # A gc that looked before the pin was written may still be removing shards.
    if made_whole(run.storage, dataset.manifest, prepared.request, executor)[0] is None:
        prepare(job, executor)


def _check_model_is_there(run: Run) -> None:
    if not run.storage.head(run.key(f"{MODEL}/config.json")):
        raise AiosError(
            f"The run {run.name} is finished, but its model is no longer at {run.url(MODEL)}. Put it back, "
            f"make it again with `aios runs export {run.name} --output {run.url(MODEL)}`, or add --restart."
        )


def _has_stepped_down(run: Run, error: AiosError) -> bool:
    """Whether the attempt has stored how the next can do better, which torchrun's restart will need."""
    records = (MEMORY_LIMIT, COMPILE_FAILURE)
    return isinstance(error, Interruption) and any(run.storage.head(run.key(file)) for file in records)


def _forget_if_untrained(run: Run, ticket: Ticket) -> None:
    """A job that failed before its first step is about to be corrected, and should need no --restart."""
    with suppress(AiosError):
        if ticket.holds(run.storage) and not (run.storage.head(run.key(METRICS)) or kept_steps(run)):
            maintenance.clear(run)


def _report_is_stale(run: Run) -> bool:
    """The driver may have been killed just as its workers finished."""
    page, result = (run.storage.head(run.key(file)) for file in (REPORT, RESULT))
    return not (page and result and page.modified >= result.modified)


def _report(run: Run, dataset: Dataset) -> None:
    try:
        if pinned := read_run_spec(run):
            run.storage.put(run.key(REPORT), report(run, pinned, dataset).encode(errors="replace"))
    except AiosError as error:
        console.warn(f"the report was not written. {error}")
