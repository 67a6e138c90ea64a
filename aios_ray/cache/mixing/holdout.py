"""The held-out rows. Each source gives those whose content hashes rank lowest under the seed."""

import numpy as np
from numpy.typing import NDArray

from aios_ray.cache.format.shard import Shard
from aios_ray.cache.mixing.selection import Selection, scrambled, select_rows

HELD_OUT_ROW = np.dtype(
    [("source", "<u4"), ("shard", "<u4"), ("row", "<u4"), ("length", "<u4"), ("hash", "<u8")]
)
"""A record of `held_out.bin`. `row` counts the shard's rows before anything is held out."""

HeldOut = NDArray[np.void]


def find_candidates(
    shard: Shard, selection: Selection, count: int, seed: int, taken: NDArray[np.uint64]
) -> HeldOut:
    """Return the shard's `count` lowest-ranked rows, except contents that earlier sources have `taken`."""
    rows = select_rows(shard.samples, selection)
    hashes = shard.samples.hashes[rows.samples]
    candidates = np.zeros(len(rows), HELD_OUT_ROW)
    candidates["row"], candidates["length"], candidates["hash"] = np.arange(len(rows)), rows.lengths, hashes
    available = ~np.isin(hashes, taken)
    return _lowest_ranked(candidates[available], rows.samples[available], count, seed)


def merge_candidates(candidates: HeldOut, more: HeldOut, count: int, seed: int) -> HeldOut:
    """Return the `count` lowest-ranked rows among two sets of candidates of one source."""
    both = np.sort(np.concatenate([candidates, more]), order=["shard", "row"])
    return _lowest_ranked(both, both["shard"], count, seed)


def _lowest_ranked(rows: HeldOut, origins: np.ndarray, count: int, seed: int) -> HeldOut:
    """Return the `count` rows whose scrambled hashes are lowest, without duplicates.

    Rows of one content with different `origins` are duplicates, of which the first is kept. With the same
    origin, they are the rows of one split text, and stay together.
    """
    _, firsts, contents = np.unique(rows["hash"], return_index=True, return_inverse=True)
    rows = rows[origins == origins[firsts][contents]]
    return rows[np.argsort(scrambled(rows["hash"], seed), kind="stable")[:count]]
