"""An estimate of the memory that training takes on one GPU, from the model's shape alone."""

from dataclasses import dataclass
from typing import NamedTuple

from aios_ray.job import Job
from aios_ray.runs.base_model import ModelShape

_CPU_LOGITS_PER_CHUNK = 1 << 25


def logits_per_chunk(gpu_bytes: int | None) -> int:
    """Return how many logits to make at once. Each chunk costs a pass over the output layer's gradient."""
    return gpu_bytes // 160 if gpu_bytes else _CPU_LOGITS_PER_CHUNK


class PassSize(NamedTuple):
    """The two settings that trade speed for memory, as numbers."""

    micro_batch_sequences: int
    recomputed_layers: int


class MemoryEstimate(NamedTuple):
    parameters: int
    state_bytes: int
    """Weights, their copies, gradients and optimizer state on one GPU. No batch size makes these smaller."""
    total_bytes: int
    """The peak, with activations, logits and buffers."""


@dataclass(frozen=True)
class Workload:
    """All that decides a worker's memory, but for the size of a pass."""

    shape: ModelShape
    job: Job
    max_seq_length: int
    workers: int
    device_bytes: int
    compiled: bool
    on_gpus: bool = True

    @property
    def sequences_per_worker(self) -> int:
        return -(-self.job.train.global_batch_sequences // self.workers)

    def estimate(self, size: PassSize) -> MemoryEstimate:
        """Return the higher of two peaks: at the loss, and as the last gradients are reduced."""
        shape, train, lora = self.shape, self.job.train, self.job.model and self.job.model.lora
        computed = 4 if train.precision == "fp32" else 2
        shards = self.workers if train.strategy == "fsdp" else 1
        adapted_width = 7 * shape.hidden + shape.attention_width + 3 * shape.mlp_width
        trained = shape.layers * lora.rank * adapted_width if lora else shape.parameters
        gradients = 4 * trained // shards
        # A trained weight has its fp32 value, its gradient and two moments.
        state = 4 * gradients + (computed * shape.parameters // shards if lora else 0)
        table = shape.vocabulary * shape.hidden
        tables, gathered = table * (1 if shape.tied else 2), 0
        if shards > 1:  # The embeddings stay gathered, and a layer is fetched while another runs.
            layer = max(shape.parameters - tables, 0) // max(shape.layers, 1)
            gathered = computed * tables + (3 * computed + (0 if lora else computed + 4)) * layer
        elif self.workers > 1 or computed == 2:
            state += computed * trained

        tokens = size.micro_batch_sequences * self.max_seq_length
        logits = min(tokens * shape.vocabulary, logits_per_chunk(self.device_bytes if self.on_gpus else None))
        at_loss = tokens * self._kept_bytes(computed, size.recomputed_layers)
        at_loss += logits * (2 * computed + (0 if self.compiled else 6))
        at_loss += 0 if lora else (4 + computed) * table
        if size.micro_batch_sequences >= self.sequences_per_worker:
            at_loss -= gradients  # In a step's first pass there are none yet.
        at_end = 0 if lora else (4 + computed * (shards > 1)) * tables
        return MemoryEstimate(shape.parameters, state, state + gathered + max(at_loss, at_end))

    def _kept_bytes(self, computed: int, recomputed: int) -> int:
        """What the forward pass keeps of one token."""
        shape = self.shape
        layer = layer_bytes(shape, computed, self.compiled)
        # A recomputed layer keeps only its input, until its turn comes.
        kept = max(shape.layers - recomputed, 1) * layer + recomputed * computed * shape.hidden
        return kept + (4 + 5 * computed) * shape.hidden  # The last norm, and the loss's states and gradients.


def layer_bytes(shape: ModelShape, computed: int, compiled: bool) -> int:
    """Return what one layer keeps of one token for the backward pass, at `computed` bytes a number."""
    if compiled:  # Norms and activation functions are fused, and computed again.
        return computed * (4 * shape.hidden + shape.attention_width + 3 * shape.mlp_width)
    return computed * (4 * shape.hidden + shape.attention_width + 4 * shape.mlp_width) + 8 * shape.hidden
