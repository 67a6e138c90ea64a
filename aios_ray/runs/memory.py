"""Whether a model fits on its GPUs, said before any is claimed."""

from typing import NamedTuple

from aios_ray import console
from aios_ray.errors import AiosError, UsageError
from aios_ray.job import Job
from aios_ray.runs.base_model import Shape, resolve, shape_of

H100_BYTES = 80 << 30
LOGITS_PER_CHUNK = 1 << 27


class MemoryEstimate(NamedTuple):
    parameters: int
    state_bytes: int
    """Weights, gradients and optimizer state on one GPU. No batch size makes these smaller."""
    working_bytes: int
    """Activations, logits and buffers, roughly."""

    @property
    def total_bytes(self) -> int:
        return self.state_bytes + self.working_bytes


def memory_per_gpu(job: Job, max_seq_length: int) -> MemoryEstimate:
    """An estimate for the job's model on `train.workers` GPUs. Fetches its config, not its weights."""
    assert job.model
    return estimate(shape_of(resolve(job.model)), job, max_seq_length, job.train.workers)


def estimate(shape: Shape, job: Job, max_seq_length: int, workers: int) -> MemoryEstimate:
    train, lora = job.train, job.model and job.model.lora
    computed = 4 if train.precision == "fp32" else 2
    trained = (
        shape.layers * lora.rank * (11 * shape.hidden + 3 * shape.mlp_width) if lora else shape.parameters
    )
    # A trained weight has its fp32 value, its gradient and two moments.
    state = 16 * trained + (computed * shape.parameters if lora else 0)
    layer = layer_bytes(shape, computed, fp32_weights=train.strategy == "ddp" and not lora)
    kept = shape.layers * 4 * shape.hidden + layer if train.activation_checkpointing else shape.layers * layer
    tokens = train.micro_batch_sequences * max_seq_length
    working = tokens * kept + 12 * min(tokens * shape.vocabulary, LOGITS_PER_CHUNK)
    if train.strategy == "fsdp":
        state //= workers
        gathered = 2 * shape.vocabulary * shape.hidden + 2 * shape.parameters // max(shape.layers, 1)
        working += (computed if lora else 2 * computed + 4) * gathered
        return MemoryEstimate(shape.parameters, state, working)
    if train.precision != "fp32":
        working += 2 * trained  # Autocast's copies of the weights.
    if not lora:
        working += 10 * shape.vocabulary * shape.hidden  # The output layer's gradient, summed over chunks.
    if workers > 1:
        working = max(working, 4 * trained)  # Before its second pass, DDP moves the gradients to new buckets.
    return MemoryEstimate(shape.parameters, state, working)


def layer_bytes(shape: Shape, computed: int, fp32_weights: bool) -> int:
    """What one layer keeps of one token for the backward pass, at `computed` bytes a number."""
    # Over fp32 weights the states between layers are fp32 too, and autocast copies them for each projection.
    copies = 10 * shape.hidden if fp32_weights and computed == 2 else 0
    return computed * (12 * shape.hidden + 4 * shape.mlp_width) + copies


def check_fit(shape: Shape, job: Job, max_seq_length: int, gpu_bytes: int) -> None:
    """Refuse what cannot fit, and warn of what probably will not."""
    need = estimate(shape, job, max_seq_length, job.train.workers)
    has = f"a GPU has {console.size(gpu_bytes)} (set train.gpu_memory_gb if yours differ)"
    if need.state_bytes > gpu_bytes:
        ways = [] if job.model and job.model.lora else ["model.lora.rank=16"]
        sharded = job.model_copy(update={"train": job.train.model_copy(update={"strategy": "fsdp"})})
        enough = next(
            (n for n in range(1, 4097) if _fits(shape, sharded, max_seq_length, n, gpu_bytes)), None
        )
        ways.insert(
            0, "train.strategy=fsdp with " + (f"train.workers={enough} or more" if enough else "more")
        )
        raise UsageError(
            f"The model has about {shape.parameters / 1e9:.1f}B parameters. Under {job.train.strategy}, its "
            f"weights, gradients and optimizer state take {console.size(need.state_bytes)} on each GPU, but "
            f"{has}. Use {', or '.join(ways)}."
        )
    if need.total_bytes > gpu_bytes:
        console.warn(
            f"training is estimated to take {console.size(need.total_bytes)} on each GPU, and {has}. "
            f"{_advice(job)}"
        )


def fewest_workers(shape: Shape, job: Job, max_seq_length: int, gpu_bytes: int) -> int:
    """How far the job can shrink: under FSDP, each lost worker's share falls to the others."""
    if job.train.strategy == "ddp":
        return 1
    counts = range(1, job.train.workers)
    return next((n for n in counts if _fits(shape, job, max_seq_length, n, gpu_bytes)), job.train.workers)


def out_of_memory(job: Job) -> AiosError:
    return AiosError(f"A worker ran out of memory. {_advice(job)}")


def _advice(job: Job) -> str:
    """The settings that would lower this job's memory."""
    train = job.train
    same_run = [
        "train.micro_batch_sequences=1" if train.micro_batch_sequences > 1 else "",
        "" if train.activation_checkpointing else "train.activation_checkpointing=true",
        "more train.workers" if train.strategy == "fsdp" else "train.strategy=fsdp on several GPUs",
    ]
    new_run = ["a lower data.max_seq_length", "" if job.model and job.model.lora else "model.lora.rank=16"]
    return (
        f"These lower it and keep the run: {', '.join(filter(None, same_run))}. "
        f"These need --restart: {', '.join(filter(None, new_run))}."
    )


def _fits(shape: Shape, job: Job, max_seq_length: int, workers: int, gpu_bytes: int) -> bool:
    return estimate(shape, job, max_seq_length, workers).total_bytes <= gpu_bytes
