"""Who computes which rows of a batch. This decides speed and memory, never the result."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from aios_ray.batching.batch import Batch
from aios_ray.batching.packing import spans

_FILLER_TOKENS = 8


@dataclass(frozen=True)
class MicroBatch:
    """What the model sees in one pass: one line of packed rows, or a line for each row, padded at its end."""

    number: int
    """Its position among the micro-batches of all workers."""
    input_ids: NDArray[np.int64]
    position_ids: NDArray[np.int64]
    lengths: NDArray[np.int64]
    """Of the runs of tokens that attend to each other."""
    positions: NDArray[np.int64]
    """The places, in the flattened lines, that predict a label."""
    targets: NDArray[np.int64]


def share(batch: Batch, rank: int, workers: int, micro_sequences: int, one_line: bool) -> list[MicroBatch]:
    """The passes of worker `rank`. Filler, which has no labels, gives all workers equally many."""
    size = min(micro_sequences, -(-batch.sequences // workers))
    edges = batch.bounds[[*range(0, batch.sequences, size), batch.sequences]]
    groups = [np.arange(first, last) for first, last in pairwise(edges)]
    if not one_line:
        groups = [alike for group in groups for alike in _of_like_length(batch, group)]
    numbers = range(rank, -(-len(groups) // workers) * workers, workers)
    return [micro_batch(batch, groups[n], one_line, n) if n < len(groups) else _filler(n) for n in numbers]


def micro_batch(batch: Batch, rows: NDArray[np.int64], one_line: bool, number: int = 0) -> MicroBatch:
    lengths = batch.lengths[rows]
    widths = lengths if one_line else np.full(len(rows), lengths.max())
    source = spans(batch.starts[rows], lengths)
    target = spans(np.cumsum(widths) - widths, lengths)
    input_ids = np.zeros(widths.sum(), np.int64)
    input_ids[target] = batch.tokens[source]
    labelled = target[batch.predicted[source]]
    shape = (1 if one_line else len(rows), -1)
    position_ids = spans(np.zeros_like(widths), widths).reshape(shape)
    return MicroBatch(
        number, input_ids.reshape(shape), position_ids, widths, labelled - 1, input_ids[labelled]
    )


def _of_like_length(batch: Batch, rows: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """Groups of rows that, once padded, take no more memory than all of `rows` would when packed."""
    budget = int(batch.lengths[rows].sum())
    rest = rows[np.argsort(-batch.lengths[rows], kind="stable")]
    groups = []
    while len(rest):
        group, rest = np.split(rest, [budget // batch.lengths[rest[0]]])
        groups.append(group)
    return groups


def _filler(number: int) -> MicroBatch:
    nothing = Batch.empty(np.array([_FILLER_TOKENS]), np.array([0, 1]))
    return micro_batch(nothing, np.array([0]), True, number)
