"""What `auto` means for `compile`, `micro_batch_sequences` and `activation_checkpointing`.

None of them changes the result, so each attempt chooses anew: the fastest that is estimated to fit, and less
than what has run out of memory before.
"""

from collections.abc import Iterator
from contextlib import suppress

import msgspec

from aios_ray.job import Job
from aios_ray.runs.base_model import ModelShape
from aios_ray.runs.memory.estimate import PassSize, Workload
from aios_ray.runs.run import COMPILE_FAILURE, MEMORY_LIMIT, DamagedRecord, Run

_USABLE_SHARE = 0.9
"""The rest is for the driver, NCCL, fragmentation and the estimate's error."""
_MOST_TOKENS = 32_768
"""A larger pass is no faster."""
_PASS_OVERHEAD_TOKENS = 1024
"""Accumulating a pass's gradients and launching it take about as long as this many tokens."""
_UNCOMPILED_MFU = 1 / 3
_COMPILING_PAYS_SECONDS = 240
"""It takes about a minute, and is expected to save a quarter."""


def compiles(job: Job, shape: ModelShape, max_seq_length: int, steps: int, flops_per_second: float) -> bool:
    """Whether to compile a run of `steps` on GPUs that together have this peak speed."""
    train = job.train
    if train.compile != "auto":
        return train.compile
    tokens = steps * train.global_batch_sequences * max_seq_length
    flops = (4 if job.model and job.model.lora else 6) * shape.parameters * tokens
    is_long = flops / (flops_per_second * _UNCOMPILED_MFU) >= _COMPILING_PAYS_SECONDS
    return is_long and train.packing and train.precision != "fp32"


def fastest_that_fits(work: Workload, limit: PassSize | None = None) -> PassSize:
    """Return the size to train with; the leanest that the settings allow, if none fits."""
    sizes = list(_sizes(work, limit))
    return next((size for size in sizes if fits(work, size)), sizes[-1])


def fits(work: Workload, size: PassSize) -> bool:
    return work.estimate(size).total_bytes <= _USABLE_SHARE * work.device_bytes


def _sizes(work: Workload, limit: PassSize | None) -> Iterator[PassSize]:
    """Yield what the settings allow, fastest first. Layers are recomputed only once a pass is smallest."""
    train, each, length = work.job.train, work.sequences_per_worker, work.max_seq_length
    if train.micro_batch_sequences != "auto":
        counts = [evened(train.micro_batch_sequences, each)]
    else:
        most = min(each, _MOST_TOKENS // length if work.on_gpus else 1, limit[0] if limit else each)
        counts = sorted(
            range(1, max(most, 1) + 1),
            key=lambda count: -(-each // count) * (count * length + _PASS_OVERHEAD_TOKENS),
        )
    layers = work.shape.layers
    fewest = most_layers = layers * (train.activation_checkpointing is True)
    if train.activation_checkpointing == "auto":
        fewest, most_layers = min(limit[1], layers) if limit else 0, layers
    yield from (PassSize(count, fewest) for count in counts)
    yield from (PassSize(min(counts), recomputed) for recomputed in range(fewest, most_layers + 1))


def evened(sequences: int, per_worker: int) -> int:
    """Return the smallest pass that needs no more passes than one of `sequences` does."""
    return -(-per_worker // -(-per_worker // sequences))


class MemoryLimit(msgspec.Struct, frozen=True):
    """The most that attempts may take on, since more ran out of memory."""

    setup: str
    micro_batch_sequences: int
    recomputed_layers: int


class CompileFailure(msgspec.Struct, frozen=True):
    """Left by an attempt whose compiled code failed, so that later ones with that torch run uncompiled."""

    torch_version: str
    reason: str


def read_compile_failure(run: Run, torch_version: str) -> str | None:
    with suppress(DamagedRecord):
        if (failure := run.read(COMPILE_FAILURE, CompileFailure)) and failure.torch_version == torch_version:
            return failure.reason
    return None


def setup_of(job: Job, workers: int, on_gpus: bool) -> str:
    """Name the circumstances in which a limit holds."""
    shards = workers if job.train.strategy == "fsdp" else 1
    return f"{'GPU' if on_gpus else 'CPU'}, {shards} shards"


def read_limit(run: Run, setup: str) -> PassSize | None:
    with suppress(DamagedRecord):
        if (limit := run.read(MEMORY_LIMIT, MemoryLimit)) and limit.setup == setup:
            return PassSize(limit.micro_batch_sequences, limit.recomputed_layers)
    return None


def lower_limit(run: Run, job: Job, setup: str, failed: PassSize, layers: int) -> PassSize | None:
    """Make later attempts take less than `failed`. Return the new limit, or None if there is no less."""
    sequences, recomputed = failed
    if job.train.micro_batch_sequences == "auto" and sequences > 1:
        lower = PassSize(sequences // 2, recomputed)
    elif job.train.activation_checkpointing == "auto" and recomputed < layers:
        lower = PassSize(sequences, min(recomputed + -(-layers // 4), layers))
    else:
        # Whatever the user now changes, the limit is out of date.
        run.storage.delete([run.key(MEMORY_LIMIT)])
        return None
    run.write(MEMORY_LIMIT, MemoryLimit(setup, *lower))
    return lower
