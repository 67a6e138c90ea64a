"""Putting whole rows into sequences."""

from bisect import bisect_left, insort

import numpy as np
from numpy.typing import NDArray

_OPEN_SEQUENCES = 4096
"""The most sequences that still take rows. This bounds the search, and so the time for each row."""


def pack(lengths: NDArray[np.int64], capacity: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return an order for the rows, and the bounds in that order of sequences of at most `capacity` tokens.

    This is best-fit packing: each row in turn goes to the fullest sequence that has room. Sorting by length
    first would fill a little better, but would put like rows together and so undo the shuffle.
    """
    shortest = int(lengths.min(initial=capacity))
    gaps: list[tuple[int, int]] = []
    assignment, opened = [], 0
    for length in lengths.tolist():
        fitting = bisect_left(gaps, (length, 0))
        if fitting < len(gaps):
            room, sequence = gaps.pop(fitting)
        else:
            room, sequence = capacity, opened
            opened += 1
        assignment.append(sequence)
        if room - length >= shortest:
            insort(gaps, (room - length, sequence))
            if len(gaps) > _OPEN_SEQUENCES:
                del gaps[0]
    sequence_of_row = np.array(assignment, dtype=np.int64)
    return np.argsort(sequence_of_row, kind="stable"), bounds_of(np.bincount(sequence_of_row))


def bounds_of(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return where each of some adjoining spans of these sizes starts, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


def spans(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return all indices of the spans that have these starts and lengths, one span after the other."""
    bounds = bounds_of(lengths)
    return np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], lengths)


def split_lengths(total: int, longest: int) -> NDArray[np.int64]:
    """Return lengths that add up to `total`, all but the last as long as `longest`."""
    return np.minimum(np.arange(total, 0, -longest), longest)
