"""The whole check at start-up: which path an attempt takes, and in passes of what size."""

import socket
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace

from aios_ray.batching.shares import MicroBatching
from aios_ray.errors import UsageError
from aios_ray.job import Job
from aios_ray.runs import tuning
from aios_ray.runs.base_model import Shape
from aios_ray.runs.history import ComputePath
from aios_ray.runs.memory import PassSize, Workload
from aios_ray.runs.run import Run
from aios_ray.training.compute.compiling import shared_through
from aios_ray.training.devices import usable_bytes
from aios_ray.training.fast_paths.compiled import try_compiling
from aios_ray.training.fast_paths.offsets import OffsetCheck
from aios_ray.training.fast_paths.packing import try_packing
from aios_ray.training.meter import cost_of, peak_flops_of
from aios_ray.training.parallelize import ParallelModel

_UNKNOWN_GPU_FLOPS = 100e12


@dataclass(frozen=True)
class DataSizes:
    max_seq_length: int
    longest_row: int
    most_tokens: int
    """That any batch has, held-out ones included."""
    steps: int


class PathChooser:
    """`path` is what is being tried or was chosen, and None until passes have a size."""

    def __init__(self, job: Job, run: Run, note: Callable[[str], None]) -> None:
        self._job, self._run, self._note = job, run, note
        self.path: ComputePath | None = None

    def choose(self, parallel: ParallelModel, shape: Shape, data: DataSizes) -> MicroBatching:
        """Set the model to its fastest path that is right and fits, and return how to cut its batches."""
        model, train = parallel.log_probs, self._job.train
        model.eval()
        self._fall_back(try_packing(parallel, data.longest_row))
        offsets = OffsetCheck(parallel, data.longest_row)
        batching = MicroBatching(0, "packed" if model.packs else "padded", cost=cost_of(model.model))
        if offsets.depends_on_longer_rows():
            self._fall_back(
                [f"In {model.config.model_type}, a long row changes the others, so each runs alone."]
            )
            batching = replace(batching, rows="alone")

        work, size = self._plan(parallel, shape, data, batching)
        tokens = min(size.micro_batch_sequences * data.max_seq_length, data.most_tokens)
        batching = replace(batching, tokens=tokens)
        self._record(parallel, batching, size, work.compiled)
        if batching.rows == "packed" and (safe := offsets.longest_safe_line(tokens)) < tokens:
            batching, size = self._stay_below(safe, parallel, work, batching, size)

        for layer in model.layers[: size.recomputed_layers]:
            layer.recomputed = True
        if work.compiled:
            full_lines = batching.rows == "packed" and train.packing and batching.tokens >= data.longest_row
            batching = replace(batching, fixed_length=full_lines)
            self._record(parallel, batching, size, True)
            shared = shared_through(self._run, batching.tokens, parallel.mesh.group.rank == 0)
            with shared if train.share_compiled_code else nullcontext():
                self._fall_back(try_compiling(parallel, batching, data.longest_row))
        model.train()
        parallel.drop_copies()
        self._record(parallel, batching, size, model.compiler.enabled)
        return replace(batching, fixed_length=batching.fixed_length and model.compiler.enabled)

    def _plan(
        self, parallel: ParallelModel, shape: Shape, data: DataSizes, batching: MicroBatching
    ) -> tuple[Workload, PassSize]:
        """Every worker plans for the smallest and slowest device of all."""
        model, group, train = parallel.log_probs, parallel.mesh.group, self._job.train
        on_gpus, room = group.device.type == "cuda", usable_bytes(group.device)
        if not on_gpus:
            room //= group.gathered(socket.gethostname()).count(socket.gethostname())
        elif train.gpu_memory_gb:
            room = min(room, int(train.gpu_memory_gb * 2**30))
        room, flops = group.table([room, peak_flops_of(group.device) or _UNKNOWN_GPU_FLOPS]).amin(0).tolist()
        job = self._job.with_train(precision=model.precision)
        if not model.model.supports_gradient_checkpointing:
            if train.activation_checkpointing is True:
                raise UsageError(
                    "This model cannot checkpoint activations. Remove train.activation_checkpointing."
                )
            job = job.with_train(activation_checkpointing=False)
        if batching.rows == "packed" and not model.attends_by_row and train.micro_batch_sequences == "auto":
            job = job.with_train(micro_batch_sequences=1)  # A dense mask costs the line's length squared.
        shape = replace(shape, layers=len(model.layers))
        tokens = data.steps * train.global_batch_sequences * data.max_seq_length
        may_compile = train.compile is True or (on_gpus and batching.rows == "packed")
        compiled = may_compile and tuning.compiles(job, shape, tokens, flops * group.size)
        work = Workload(
            shape, job, data.max_seq_length, parallel.mesh.data_size, int(room), compiled, on_gpus
        )
        setup = tuning.setup_of(job, group.size, on_gpus)
        limit = group.gathered(tuning.read_limit(self._run, setup) if group.rank == 0 else None)[0]
        return work, tuning.fastest_that_fits(work, limit)

    def _stay_below(
        self, safe: int, parallel: ParallelModel, work: Workload, batching: MicroBatching, size: PassSize
    ) -> tuple[MicroBatching, PassSize]:
        """Keep rows from offsets of `safe` or more. A line's last token may be there: it predicts nothing."""
        sequences = (safe + 1) // work.max_seq_length
        tokens = (
            tuning.evened(sequences, work.sequences_per_worker) * work.max_seq_length if sequences else safe
        )
        if tokens >= batching.tokens:
            return batching, size
        self._fall_back(
            [
                f"In {parallel.log_probs.config.model_type}, a row changes if it lies beyond token {safe:,} "
                f"of a line, so a line has at most {tokens:,} tokens, or a single row."
            ]
        )
        return replace(batching, tokens=tokens), size._replace(
            micro_batch_sequences=-(-tokens // work.max_seq_length)
        )

    def _record(
        self, parallel: ParallelModel, batching: MicroBatching, size: PassSize, compiled: bool
    ) -> None:
        model = parallel.log_probs
        self.path = ComputePath(
            precision=model.precision,
            attention=model.kernel if model.attends_by_row else model.config._attn_implementation,
            packed=batching.rows == "packed",
            chunked_loss=model.chunks,
            compiled=compiled,
            micro_batch_sequences=size.micro_batch_sequences,
            recomputed_layers=size.recomputed_layers,
            layers=len(model.layers),
        )

    def _fall_back(self, messages: Iterable[str]) -> None:
        for message in messages:
            if self._job.train.on_fallback == "error":
                raise UsageError(
                    f"A fast path cannot be taken, and train.on_fallback is `error`. {message} "
                    "Set train.on_fallback=warn to train that way."
                )
            self._note(f"Warning: {message}")
