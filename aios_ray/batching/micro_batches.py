"""Who computes which rows of a batch, and in which pass. This decides speed and memory, never the result."""

import heapq
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aios_ray.batching.batch import Batch
from aios_ray.batching.packing import pack, run_lengths, spans

Indices = NDArray[np.int64]

_FULL = 0.97
_FILLER_TOKENS = 8
_LONGEST_FILLER_ROW = 256


class FlopCounter(NamedTuple):
    """The arithmetic of training a model, in FLOPs."""

    per_token: float = 1
    per_label: float = 0
    per_pair: float = 0
    """For a token and each one that it attends to."""

    def of_rows(self, batch: Batch) -> NDArray[np.float64]:
        lengths = batch.lengths.astype(np.float64)
        labels = np.add.reduceat(batch.predicted, batch.starts[:-1], dtype=np.int64)
        return (
            self.per_token * lengths + self.per_label * labels + self.per_pair * lengths * (lengths + 1) / 2
        )


@dataclass(frozen=True)
class MicroBatching:
    """How a batch is cut into passes."""

    tokens: int
    """The most in one pass. A longer row has a pass to itself."""
    rows: Literal["packed", "padded", "alone"] = "packed"
    """Whether a pass is one line of rows, a padded line for each row, or a single row."""
    fixed_length: bool = False
    """Whether filler makes every packed line `tokens` long, so that compiled code sees one shape."""
    cost: FlopCounter = FlopCounter()  # noqa: RUF009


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


def share(batch: Batch, rank: int, workers: int, batching: MicroBatching) -> list[MicroBatch]:
    """Return the passes of worker `rank`. Filler, which has no labels, gives all workers equally many.

    Passes that run at the same time cost about the same, and so do the workers' whole shares.
    """
    costs = batching.cost.of_rows(batch)
    if batching.rows == "alone":
        groups = list(np.arange(len(costs))[:, None])
    else:
        groups = _balanced(batch, costs, workers, batching.tokens)
    # Longest first, which is where attention looks for rows that deserve a kernel of their own.
    groups = [group[np.argsort(-batch.lengths[group], kind="stable")] for group in groups]
    if batching.rows == "padded":
        groups = [alike for group in groups for alike in _of_like_length(batch, group)]
    groups.sort(key=lambda group: -costs[group].sum())
    groups += [np.arange(0)] * (-len(groups) % workers)
    # Dealt to and fro, so that no worker always gets the dearest pass of a round.
    numbers = [
        first + (workers - 1 - rank if turn % 2 else rank)
        for turn, first in enumerate(range(0, len(groups), workers))
    ]
    line = batching.tokens if batching.fixed_length else 0
    return [micro_batch(batch, groups[n], batching.rows == "packed", n, line) for n in numbers]


def micro_batch(batch: Batch, rows: Indices, one_line: bool, number: int = 0, line: int = 0) -> MicroBatch:
    """Return the pass over `rows`. One line is made up to at least `line` tokens with rows of filler."""
    lengths = batch.lengths[rows]
    if one_line := one_line or not len(rows):
        missing = max(line, 0 if len(rows) else _FILLER_TOKENS) - lengths.sum()
        widths = np.concatenate([lengths, filler_rows(missing, batch.lengths.max())])
    else:
        widths = np.full(len(rows), lengths.max())
    source = spans(batch.starts[rows], lengths)
    target = spans((np.cumsum(widths) - widths)[: len(rows)], lengths)
    input_ids = np.zeros(widths.sum(), np.int64)
    input_ids[target] = batch.tokens[source]
    labelled = target[batch.predicted[source]]
    shape = (1 if one_line else len(rows), -1)
    position_ids = spans(np.zeros_like(widths), widths).reshape(shape)
    return MicroBatch(
        number, input_ids.reshape(shape), position_ids, widths, labelled - 1, input_ids[labelled]
    )


def filler_rows(tokens: int, longest_row: int) -> NDArray[np.int64]:
    """Return the lengths of rows that fill `tokens`. The model may know no position beyond `longest_row`."""
    return run_lengths(tokens, min(_LONGEST_FILLER_ROW, longest_row))


def _balanced(batch: Batch, costs: NDArray[np.float64], workers: int, capacity: int) -> list[Indices]:
    """Return the rows of each pass: as few rounds of passes as there is room in, of about equal cost."""
    if np.diff(batch.starts[batch.bounds]).max() > capacity:
        order, bounds = pack(np.minimum(batch.lengths, capacity), capacity)
        return np.split(order, bounds[1:-1])
    passes = workers * -(-len(batch.tokens) // (workers * capacity))
    # Single rows can be shared out more evenly than sequences, but fit only where there is room to spare.
    if len(batch.tokens) <= _FULL * passes * capacity:
        homes = _dearest_first(costs, batch.lengths, passes, capacity)
        if homes.max() < passes:
            return _members(homes)
    costs, sizes = (np.add.reduceat(of_rows, batch.bounds[:-1]) for of_rows in (costs, batch.lengths))
    while (homes := _dearest_first(costs, sizes, passes, capacity)).max() >= passes:
        passes = workers * (int(homes.max()) // workers + 1)
    return _members(np.repeat(homes, np.diff(batch.bounds)))


def _dearest_first(costs: NDArray[np.float64], sizes: Indices, passes: int, capacity: int) -> Indices:
    """Return the pass of each item: the cheapest so far that has room for it, or else a further one."""
    open_passes = [(0.0, number, 0) for number in range(passes)]
    homes, order = np.empty(len(costs), np.int64), np.argsort(-costs, kind="stable")
    for item, cost, size in zip(order.tolist(), costs[order].tolist(), sizes[order].tolist(), strict=True):
        while open_passes and open_passes[0][2] + size > capacity:
            heapq.heappop(open_passes)
        if not open_passes:
            open_passes, passes = [(0.0, passes, 0)], passes + 1
        spent, homes[item], filled = cheapest = open_passes[0]
        heapq.heapreplace(open_passes, (spent + cost, cheapest[1], filled + size))
    return homes


def _members(homes: Indices) -> list[Indices]:
    groups = np.split(np.argsort(homes, kind="stable"), np.cumsum(np.bincount(homes))[:-1])
    return [group for group in groups if len(group)]


def _of_like_length(batch: Batch, rows: Indices) -> list[Indices]:
    """Cut `rows`, longest first, into groups that take no more memory padded than all of them packed."""
    budget, groups = int(batch.lengths[rows].sum()), []
    while len(rows):
        group, rows = np.split(rows, [budget // batch.lengths[rows[0]]])
        groups.append(group)
    return groups
