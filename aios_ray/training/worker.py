"""One worker's part in an attempt: from the stored run to the exported model."""

from collections.abc import Callable
from contextlib import ExitStack

from msgspec.structs import replace

from aios_ray.batching.feed import held_out
from aios_ray.batching.plan import Plan, StepIndex
from aios_ray.batching.windows import Windows
from aios_ray.cache.read.dataset import Dataset
from aios_ray.runs import checkpoints
from aios_ray.runs.base_model import shape_of
from aios_ray.runs.metrics import Metrics, MetricsWriter
from aios_ray.runs.reporting.trackers import tracking
from aios_ray.runs.run import MODEL, RESULT, STEP_INDEX, Result, now
from aios_ray.runs.run_spec import RunSpec, library_versions, pinned_precision, read_run_spec
from aios_ray.runs.worker_spec import WorkerSpec
from aios_ray.storage import open_storage
from aios_ray.training.checkpoint import Saver, resume
from aios_ray.training.devices import resolve_precision
from aios_ray.training.failures import explained, stepping_down
from aios_ray.training.fast_paths.choose import PathChooser
from aios_ray.training.fast_paths.workload import DataFacts
from aios_ray.training.loop import train_steps
from aios_ray.training.model.export import export
from aios_ray.training.model.loaded_model import LoadedModel
from aios_ray.training.objectives import SupervisedObjective
from aios_ray.training.parallel.context import DistributedContext
from aios_ray.training.parallel.mesh import Mesh, whole
from aios_ray.training.parallel.parallelize import parallelize
from aios_ray.training.profiler import profiling
from aios_ray.training.trainer import NotFinite, Trainer


def work(
    worker_spec: WorkerSpec, group: DistributedContext, must_stop: Callable[[], bool] = lambda: False
) -> None:
    """Take the run from its newest checkpoint to its result, or to a checkpoint if it must stop first.

    Only the pinned dataset is read, never a source. The first worker does all the writing but checkpoints.
    """
    job, run, first = worker_spec.job, worker_spec.run, group.rank == 0
    train, metrics_writer = job.train, MetricsWriter(worker_spec)
    with stepping_down(worker_spec, group, metrics_writer.progress), explained(job), ExitStack() as stack:
        if first:
            stack.enter_context(metrics_writer)
        pin, layout = (
            _pin_with_precision(worker_spec, group, metrics_writer.note),
            run.read(STEP_INDEX, StepIndex),
        )
        assert layout and job.model
        precision = pin.train["precision"]
        dataset, eval_dataset = (Dataset.open(run.storage, pin.dataset_key, s) for s in ("train", "eval"))
        plan = Plan(Windows(dataset, train.seed, train.packing), train.global_batch_sequences, layout)
        evaluation = held_out(eval_dataset)
        if pin.model.fingerprint:  # Its files are pinned, not its place: the folder may have been moved.
            pin = replace(pin, model=replace(pin.model, name=job.model.name_or_path))

        with metrics_writer.timed("load"):
            subject = LoadedModel.open(run, pin, dataset, job.model.trust_remote_code)
            model = parallelize(
                subject.model, Mesh.of(group, train), job.with_train(precision=precision).train
            )
        with metrics_writer.timed("check"):
            most_tokens = max(dataset.tokens, eval_dataset.tokens)
            facts = DataFacts(
                dataset.max_seq_length, layout.longest_row, most_tokens, layout.steps, dataset[0]["input_ids"]
            )
            chooser = PathChooser(model, job, run, facts, metrics_writer.note)
            batching = chooser.choose(shape_of(pin.model), metrics_writer.set_path)
        trainer = Trainer(model, SupervisedObjective(), batching, train)
        for text in _changed_libraries(pin):
            metrics_writer.note(text)
        with metrics_writer.timed("resume"):
            done = resume(run, group, trainer.optimizer.state, metrics_writer.note)
        if first:
            worker_spec.check_writer()
            checkpoints.discard_after(run, done)
            metrics_writer.begin(done)
        track = stack.enter_context(
            tracking(train.trackers if first else (), run, pin, done, metrics_writer.note)
        )
        traced_steps = layout.steps - done if train.profile and first else 0
        step_ended = stack.enter_context(profiling(run, group.device, traced_steps, metrics_writer.note))

        def record(metrics: Metrics) -> None:
            if first:
                metrics_writer.add(metrics)
                track(metrics)
                step_ended()

        def told_to_stop() -> bool:
            return metrics_writer.stop_asked or must_stop()

        saver = Saver(worker_spec, group, trainer.optimizer.state, precision, metrics_writer.store_metrics)
        try:
            done = train_steps(
                trainer, plan, evaluation, done, saver, record, metrics_writer.timed, told_to_stop
            )
        except NotFinite:
            # The first worker to fail ends them all, so none may before the earlier steps are stored.
            saver.wait()
            metrics_writer.store_metrics()
            group.any(True)
            raise
        if done < layout.steps:
            return
        metrics_writer.progress.exporting = True
        if first:
            run.storage.delete_folder(run.key(MODEL))
        dtype = precision if train.export_dtype == "auto" else train.export_dtype
        with metrics_writer.timed("export"):
            export(subject, whole, done, dtype, open_storage(run.url(MODEL)) if first else None)
        if first:
            worker_spec.check_writer()
            run.write(RESULT, Result(done, now()))


def _pin_with_precision(
    worker_spec: WorkerSpec, group: DistributedContext, note: Callable[[str], None]
) -> RunSpec:
    """Return the run's pin, once `precision: auto` has come to what the run's first workers made of it."""
    pin = read_run_spec(worker_spec.run)
    assert pin
    precision = pinned_precision(
        worker_spec.run, pin, resolve_precision(worker_spec.job.train.precision, group.device)
    )
    if precision == "fp32" and resolve_precision("auto", group.device) == "bf16":
        note("This run is pinned to fp32. On these GPUs, a run in bf16 is several times as fast.")
    return replace(pin, train=pin.train | {"precision": precision})


def _changed_libraries(pin: RunSpec) -> list[str]:
    return [
        f"Warning: the run began with {name} {pin.versions[name]}, and goes on with {version}."
        for name, version in library_versions().items()
        if pin.versions.get(name, version).partition("+")[0] != version.partition("+")[0]
    ]
