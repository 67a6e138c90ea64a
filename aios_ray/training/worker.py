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
from aios_ray.runs.base_model import shape_of
from aios_ray.runs.journal import Journal, Metrics
from aios_ray.runs.pin import Pin, library_versions, pinned_precision, read_pin
from aios_ray.runs.run import LAYOUT, MODEL, RESULT, Result, now
from aios_ray.runs.trackers import tracking
from aios_ray.storage import open_storage
from aios_ray.training.checkpoint import Saver, resume
from aios_ray.training.devices import resolve_precision
from aios_ray.training.export import export
from aios_ray.training.failures import explained, stepping_down
from aios_ray.training.fast_paths.choose import PathChooser
from aios_ray.training.fast_paths.workload import DataFacts
from aios_ray.training.group import Group
from aios_ray.training.loop import train_steps
from aios_ray.training.mesh import Mesh, whole
from aios_ray.training.objectives import SupervisedObjective
from aios_ray.training.parallelize import parallelize
from aios_ray.training.profiler import profiling
from aios_ray.training.subject import Subject
from aios_ray.training.trainer import NotFinite, Trainer


def work(assignment: Assignment, group: Group, must_stop: Callable[[], bool] = lambda: False) -> None:
    """Take the run from its newest checkpoint to its result, or to a checkpoint if it must stop first.

    Only the pinned dataset is read, never a source. The first worker does all the writing but checkpoints.
    """
    job, run, first = assignment.job, assignment.run, group.rank == 0
    train, journal = job.train, Journal(assignment)
    with stepping_down(assignment, group, journal.progress), explained(job), ExitStack() as stack:
        if first:
            stack.enter_context(journal)
        pin, layout = _pin_with_precision(assignment, group, journal.note), run.read(LAYOUT, Layout)
        assert layout and job.model
        precision = pin.train["precision"]
        dataset, eval_dataset = (Dataset.open(run.storage, pin.dataset_key, s) for s in ("train", "eval"))
        plan = Plan(Windows(dataset, train.seed, train.packing), train.global_batch_sequences, layout)
        evaluation = held_out(eval_dataset)
        if pin.model.fingerprint:  # Its files are pinned, not its place: the folder may have been moved.
            pin = replace(pin, model=replace(pin.model, name=job.model.name_or_path))

        with journal.timed("load"):
            subject = Subject.open(run, pin, dataset, job.model.trust_remote_code)
            model = parallelize(
                subject.model, Mesh.of(group, train), job.with_train(precision=precision).train
            )
        with journal.timed("check"):
            most_tokens = max(dataset.tokens, eval_dataset.tokens)
            facts = DataFacts(
                dataset.max_seq_length, layout.longest_row, most_tokens, layout.steps, dataset[0]["input_ids"]
            )
            chooser = PathChooser(model, job, run, facts, journal.note)
            batching = chooser.choose(shape_of(pin.model), journal.set_path)
        trainer = Trainer(model, SupervisedObjective(), batching, train)
        for text in _changed_libraries(pin):
            journal.note(text)
        with journal.timed("resume"):
            done = resume(run, group, trainer.optimizer.state, journal.note)
        if first:
            assignment.check_writer()
            checkpoints.discard_after(run, done)
            journal.begin(done)
        track = stack.enter_context(tracking(train.trackers if first else (), run, pin, done, journal.note))
        traced_steps = layout.steps - done if train.profile and first else 0
        step_ended = stack.enter_context(profiling(run, group.device, traced_steps, journal.note))

        def record(metrics: Metrics) -> None:
            if first:
                journal.add(metrics)
                track(metrics)
                step_ended()

        def told_to_stop() -> bool:
            return journal.stop_asked or must_stop()

        saver = Saver(assignment, group, trainer.optimizer.state, precision, journal.store_metrics)
        try:
            done = train_steps(trainer, plan, evaluation, done, saver, record, journal.timed, told_to_stop)
        except NotFinite:
            # The first worker to fail ends them all, so none may before the earlier steps are stored.
            saver.wait()
            journal.store_metrics()
            group.any(True)
            raise
        if done < layout.steps:
            return
        journal.progress.exporting = True
        if first:
            run.storage.delete_folder(run.key(MODEL))
        dtype = precision if train.export_dtype == "auto" else train.export_dtype
        with journal.timed("export"):
            export(subject, whole, done, dtype, open_storage(run.url(MODEL)) if first else None)
        if first:
            assignment.check_writer()
            run.write(RESULT, Result(done, now()))


def _pin_with_precision(assignment: Assignment, group: Group, note: Callable[[str], None]) -> Pin:
    """Return the run's pin, once `precision: auto` has come to what the run's first workers made of it."""
    pin = read_pin(assignment.run)
    assert pin
    precision = pinned_precision(
        assignment.run, pin, resolve_precision(assignment.job.train.precision, group.device)
    )
    if precision == "fp32" and resolve_precision("auto", group.device) == "bf16":
        note("This run is pinned to fp32. On these GPUs, a run in bf16 is several times as fast.")
    return replace(pin, train=pin.train | {"precision": precision})


def _changed_libraries(pin: Pin) -> list[str]:
    return [
        f"Warning: the run began with {name} {pin.versions[name]}, and goes on with {version}."
        for name, version in library_versions().items()
        if pin.versions.get(name, version).partition("+")[0] != version.partition("+")[0]
    ]
