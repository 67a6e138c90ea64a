"""Compiling a model on a line of the real length, and comparing the result with the uncompiled model's."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from aios_ray.batching.batch import Batch
from aios_ray.batching.micro_batches import MicroBatch, MicroBatching, filler_rows, micro_batch
from aios_ray.training.devices import random_state
from aios_ray.training.fast_paths.trials import run_trial
from aios_ray.training.fast_paths.workload import DataStats
from aios_ray.training.parallel.parallelize import ParallelModel

_ROW = 24


def try_compiling(parallel: ParallelModel, batching: MicroBatching, data: DataStats) -> Iterator[str]:
    """Turn the compiler on, or yield why not. Steps on lines of one length then find their graphs made."""
    model, dist_context, compiler = (
        parallel.log_probs,
        parallel.mesh.dist_context,
        parallel.log_probs.compiler,
    )
    # Real text: on random tokens, rounding in bf16 can change a trained model's gradients severalfold.
    length = max(min(_ROW, data.longest_row, batching.tokens), 2)
    row = np.resize(np.array(data.sample[:length]) % model.config.vocab_size, length)
    if batching.rows == "packed" and batching.tokens >= 2 * length:
        short, real = (_between(row, n, data.longest_row) for n in (0, batching.tokens - 2 * length))
    else:
        line = batching.tokens if batching.fixed_length else 0
        short, real = (micro_batch(_rows(row, [length]), np.arange(1), True, min_length=n) for n in (0, line))
    trial = partial(run_trial, parallel, backward=True, to_weights=True)

    model.train()
    before = random_state(model.device)
    run_trial(parallel, short)
    # Compiled dropout draws other numbers, so a model that has any is compared without.
    model.train(not dist_context.any(not torch.equal(before, random_state(model.device))))
    expected = trial(short)
    compiler.turn_on(dynamic=not batching.fixed_length)
    wrong = trial(real).differs_from(expected, model.precision)
    if not model.training:
        model.train()
        trial(real)
    failure = compiler.failure or ("the compiled model gives another result" if wrong else None)
    if failure := next(filter(None, dist_context.all_gather_object(failure)), None):
        compiler.enabled = False
        yield f"Compiling failed, so the model runs uncompiled: {failure.rstrip('.')}."


def _between(row: NDArray[np.int64], filler: int, longest_row: int) -> MicroBatch:
    """Return a line that has `row` at both ends, and `filler` tokens between."""
    batch = _rows(row, [len(row), *filler_rows(filler, longest_row), len(row)])
    return micro_batch(batch, np.arange(len(batch.lengths)), True)


def _rows(row: NDArray[np.int64], lengths: Sequence[int]) -> Batch:
    """Return rows of which the first and the last are `row`, and the only ones with labels."""
    batch = Batch.empty(np.array(lengths), np.array([0, len(lengths)]))
    for start in (0, len(batch.tokens) - len(row)):
        batch.tokens[start : start + len(row)] = row
        batch.loss_mask[start + 1 : start + len(row)] = True
    return batch
