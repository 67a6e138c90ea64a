"""Compiling a model on a line of the real length, and holding the result to the uncompiled model's."""

from collections.abc import Iterator

import numpy as np
import torch

from aios_ray.batching.shares import MicroBatching, micro_batch
from aios_ray.training.fast_paths.trials import made_up_rows, run_trial
from aios_ray.training.parallelize import ParallelModel

_LENGTHS = (24, 16)


def try_compiling(parallel: ParallelModel, batching: MicroBatching, longest_row: int) -> Iterator[str]:
    """Turn the compiler on, or yield why not. The steps then find all their graphs made."""
    model, group, compiler = parallel.log_probs, parallel.mesh.group, parallel.log_probs.compiler
    lengths = [min(length, longest_row) for length in _LENGTHS]
    batch = made_up_rows(model, lengths if sum(lengths) <= batching.tokens else lengths[:1])
    rows, packed = np.arange(1 if batching.rows == "alone" else len(batch.lengths)), batching.rows == "packed"
    short = micro_batch(batch, rows, packed)
    real = micro_batch(batch, rows, packed, line=batching.tokens if batching.fixed_length else 0)

    model.train()
    # Compiled dropout draws other numbers, so a model that has any is compared without.
    model.train(not group.any(not torch.equal(*(run_trial(parallel, short).states for _ in range(2)))))
    expected = run_trial(parallel, short, backward=True)
    compiler.turn_on(dynamic=not batching.fixed_length)
    found = run_trial(parallel, real, backward=True)
    if not model.training:
        model.train()
        run_trial(parallel, real, backward=True)
    wrong = found.differs_from(expected, model.precision)
    failure = compiler.failure or ("the compiled model gives another result" if wrong else None)
    if failure := next(filter(None, group.gathered(failure)), None):
        compiler.enabled = False
        yield f"Compiling failed, so the model runs uncompiled: {failure.rstrip('.')}."
