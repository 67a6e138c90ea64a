"""Sequences with their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from aios_ray.batching.packing import bounds_of, spans
from aios_ray.cache.read.rows import Rows


@dataclass(frozen=True)
class Batch:
    """Rows laid end to end. Sequence `i` is the rows from `bounds[i]` up to `bounds[i + 1]`."""

    tokens: NDArray[np.uint32]
    predicted: NDArray[np.bool_]
    """Whether each token is a label. A row's first token never is, so no label crosses a boundary."""
    lengths: NDArray[np.int64]
    bounds: NDArray[np.int64]

    @classmethod
    def empty(cls, lengths: NDArray[np.int64], bounds: NDArray[np.int64]) -> "Batch":
        """Room for rows of these lengths, to `fill`."""
        total = int(lengths.sum())
        return cls(np.zeros(total, np.uint32), np.zeros(total, np.bool_), lengths, bounds)

    @classmethod
    def joined(cls, batches: Sequence["Batch"]) -> "Batch":
        return cls(
            np.concatenate([batch.tokens for batch in batches]),
            np.concatenate([batch.predicted for batch in batches]),
            np.concatenate([batch.lengths for batch in batches]),
            bounds_of(np.concatenate([np.diff(batch.bounds) for batch in batches])),
        )

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        """Where each row starts among the tokens, and where the last one ends."""
        return bounds_of(self.lengths)

    @property
    def sequences(self) -> int:
        return len(self.bounds) - 1

    @property
    def labels(self) -> int:
        return int(np.count_nonzero(self.predicted))

    def fill(self, places: NDArray[np.int64], rows: Rows, taken: NDArray[np.int64]) -> None:
        """Copy the rows `taken` to the rows `places` of this batch."""
        source = spans(rows.starts[taken], rows.lengths[taken])
        target = spans(self.starts[places], self.lengths[places])
        self.tokens[target] = rows.tokens[source]
        self.predicted[target] = rows.trained[source]
        self.predicted[self.starts[places]] = False

    def cut(self, start: int, stop: int) -> "Batch":
        """The sequences from `start` up to `stop`."""
        first, last = self.bounds[start], self.bounds[stop]
        span = slice(self.starts[first], self.starts[last])
        bounds = self.bounds[start : stop + 1] - first
        return Batch(self.tokens[span], self.predicted[span], self.lengths[first:last], bounds)
