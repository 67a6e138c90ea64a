"""One worker's part in an attempt: from the stored run to the exported model."""

from collections.abc import Callable
from contextlib import ExitStack

from msgspec.structs import replace

from aios_ray.batching.feed import held_out
from aios_ray.batching.plan import Layout, Plan
from aios_ray.batching.windows import Windows
from aios_ray.cache.dataset import Dataset
from aios_ray.runs import checkpoints
from aios_ray.runs.assignment import Assignment
from aios_ray.runs.journal import Journal, Metrics
from aios_ray.runs.pin import Pin, library_versions
from aios_ray.runs.run import LAYOUT, MODEL, PIN, RESULT, Result, now
from aios_ray.runs.trackers import tracking
from aios_ray.storage import open_storage
from aios_ray.training.checkpoint import Saver, resume
from aios_ray.training.export import export
from aios_ray.training.failures import explained
from aios_ray.training.group import Group
from aios_ray.training.learner import Learner, NotFinite, whole
from aios_ray.training.loop import train_steps
from aios_ray.training.subject import Subject


def work(assignment: Assignment, group: Group, must_stop: Callable[[], bool] = lambda: False) -> None:
    """Take the run from its newest checkpoint to its result, or to a checkpoint if it must stop first.

    Only the pinned dataset is read, never a source. The first worker does all the writing but checkpoints.
    """
    job, run, first = assignment.job, assignment.run, group.rank == 0
    train, journal = job.train, Journal(assignment)
    with explained(job), ExitStack() as stack:
        if first:
            stack.enter_context(journal)
        pin, layout = run.read(PIN, Pin), run.read(LAYOUT, Layout)
        assert pin and layout and job.model
        dataset = Dataset.open(run.storage, pin.dataset_key)
        plan = Plan(Windows(dataset, train.seed, train.packing), train.global_batch_sequences, layout)
        evaluation = held_out(Dataset.open(run.storage, pin.dataset_key, "eval"))

        if pin.model.fingerprint:  # Its files are pinned, not its place: the folder may have been moved.
            pin = replace(pin, model=replace(pin.model, name=job.model.name_or_path))
        subject = Subject.open(run, pin, dataset, job.model.trust_remote_code)
        learner = Learner(subject.model, train, group, layout.longest_row)
        for text in [*learner.notes, *_changed_libraries(pin)]:
            journal.note(text)
        done = resume(run, group, learner.state(), journal.note)
        for moments in learner.optimizer.state.values():
            moments["step"].fill_(done)
        if first:
            assignment.check_writer()
            checkpoints.discard_after(run, done)
            journal.begin(done)
        track = stack.enter_context(tracking(train.trackers if first else (), run, pin, done, journal.note))

        def record(metrics: Metrics) -> None:
            if first:
                journal.add(metrics)
                track(metrics)

        saver = Saver(assignment, group, learner.state(), learner.scorer.precision, journal.store_metrics)
        try:
            done = train_steps(
                learner, plan, evaluation, done, saver, record, lambda: journal.stop_asked or must_stop()
            )
        except NotFinite:
            # The first worker to fail ends them all, so none may before the earlier steps are stored.
            saver.wait()
            journal.store_metrics()
            group.any(True)
            raise
        if done < layout.steps:
            return
        if first:
            run.storage.delete_folder(run.key(MODEL))
        dtype = learner.scorer.precision if train.export_dtype == "auto" else train.export_dtype
        export(subject, whole, done, dtype, open_storage(run.url(MODEL)) if first else None)
        if first:
            assignment.check_writer()
            run.write(RESULT, Result(done, now()))


def _changed_libraries(pin: Pin) -> list[str]:
    return [
        f"Warning: the run began with {name} {pin.versions[name]}, and goes on with {version}."
        for name, version in library_versions().items()
        if pin.versions.get(name, version).partition("+")[0] != version.partition("+")[0]
    ]
