"""Turning any kept checkpoint into a model folder."""

from aios_ray.cache.read.dataset import Dataset
from aios_ray.errors import AiosError, UsageError
from aios_ray.runs.checkpoints import kept_steps, read_file, read_marker
from aios_ray.runs.run import DamagedRecord, Run
from aios_ray.runs.run_spec import read_run_spec
from aios_ray.storage import open_storage


def export_run(
    run: Run, step: int | None, output: str | None, dtype: str | None, trust_remote_code: bool
) -> tuple[int, str]:
    """Export a checkpoint, and return its step and the model's URI. Trust in code is the caller's."""
    kept = kept_steps(run)
    if not kept:
        raise AiosError(f"The run {run.name} has no checkpoint yet. Train it further first.")
    step = kept[-1] if step is None else step
    if step not in kept:
        raise UsageError(
            f"{run.name} has no checkpoint of step {step}. Choose from {', '.join(map(str, kept))}."
        )
    target = open_storage(output or run.url(f"exports/{step}"))
    if output and next(target.entries(), None):
        raise UsageError(f"{target.uri} is not empty. Give --output a new folder.")
    spec = read_run_spec(run)
    assert spec
    dataset = Dataset.open(run.storage, spec.dataset_key)

    from aios_ray.training.model.export import export_checkpoint
    from aios_ray.training.model.loaded_model import LoadedModel

    try:
        model = LoadedModel.open(run, spec, dataset, trust_remote_code)
        if next(target.entries(), None):  # The earlier export may be the last valid copy of these weights.
            _verify(run, step)
            target.delete_folder("")
        export_checkpoint(model, step, dtype, target)
    except DamagedRecord as damage:
        others = ", ".join(str(other) for other in kept if other != step)
        way = f"Put back a copy, or choose another --step: {others}." if others else "Put back a copy."
        raise DamagedRecord(f"The checkpoint of step {step} is damaged: {damage} {way}") from None
    return step, target.uri


def _verify(run: Run, step: int) -> None:
    for file in read_marker(run, step).files:
        read_file(run, step, file)
