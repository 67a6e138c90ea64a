"""What the workers know of their devices and their model, in the terms that `runs.tuning` plans in."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from aios_ray.errors import UsageError
from aios_ray.job import Job
from aios_ray.runs.base_model import ModelShape
from aios_ray.runs.memory import tuning
from aios_ray.runs.memory.estimate import PassSize, Workload
from aios_ray.runs.run import Run
from aios_ray.training.compute.log_probs import LogProbModel
from aios_ray.training.devices import usable_bytes
from aios_ray.training.meter import allowed_gpu_bytes, peak_flops_of
from aios_ray.training.parallel.parallelize import ParallelModel

_UNKNOWN_GPU_FLOPS = 100e12


@dataclass(frozen=True)
class DataFacts:
    max_seq_length: int
    longest_row: int
    most_tokens: int
    """That any batch can have, held-out ones included."""
    steps: int
    sample: Sequence[int]
    """The tokens of a real row."""


def workload_of(
    parallel: ParallelModel, job: Job, shape: ModelShape, data: DataFacts, packed: bool
) -> Workload:
    """Return the same on every worker: all plan for the smallest and slowest device among them."""
    model, group, train = parallel.log_probs, parallel.mesh.group, job.train
    on_gpus, room = group.device.type == "cuda", usable_bytes(group.device)
    if not on_gpus:
        room //= group.gathered(socket.gethostname()).count(socket.gethostname())
    else:
        room = min(room, allowed_gpu_bytes(group.device, train))
    room, flops = group.table([room, peak_flops_of(group.device) or _UNKNOWN_GPU_FLOPS]).amin(0).tolist()

    job = job.with_train(precision=model.precision)
    if not recomputable_layers(model):
        if train.activation_checkpointing is True:
            raise UsageError(
                "This model cannot checkpoint activations. Remove train.activation_checkpointing."
            )
        job = job.with_train(activation_checkpointing=False)
    if packed and not model.attends_by_row and train.micro_batch_sequences == "auto":
        job = job.with_train(micro_batch_sequences=1)  # A dense mask costs the line's length squared.
    shape = replace(shape, layers=len(model.layers))
    may_compile = train.compile is True or (on_gpus and packed)
    compiled = may_compile and tuning.compiles(
        job, shape, data.max_seq_length, data.steps, flops * group.size
    )
    return Workload(shape, job, data.max_seq_length, parallel.mesh.data_size, int(room), compiled, on_gpus)


def recomputable_layers(model: LogProbModel) -> int:
    return len(model.layers) if model.model.supports_gradient_checkpointing else 0


def earlier_compile_failure(parallel: ParallelModel, run: Run) -> str | None:
    return parallel.mesh.group.read_by_first(lambda: tuning.read_compile_failure(run, torch.__version__))


def memory_limit(parallel: ParallelModel, job: Job, run: Run) -> PassSize | None:
    """Return what attempts that ran out of memory have left, as the first worker reads it."""
    group = parallel.mesh.group
    setup = tuning.setup_of(job, group.size, group.device.type == "cuda")
    return group.read_by_first(lambda: tuning.read_limit(run, setup))
