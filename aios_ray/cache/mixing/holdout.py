"""The held-out rows. Each source gives those whose content hashes rank lowest under the seed."""

import numpy as np
from numpy.typing import NDArray

from aios_ray.cache.format.shard import Shard
from aios_ray.cache.mixing.selection import Choice, scrambled, view

HELD_OUT_ROW = np.dtype(
    [("source", "<u4"), ("shard", "<u4"), ("row", "<u4"), ("length", "<u4"), ("hash", "<u8")]
)
"""A record of `held_out.bin`. `row` counts the shard's rows before anything is held out."""

HeldOut = NDArray[np.void]


def candidates(shard: Shard, choice: Choice, count: int, seed: int, taken: NDArray[np.uint64]) -> HeldOut:
    """The shard's best `count`, apart from the contents that earlier sources have `taken`."""
    rows = view(shard.samples, choice)
    hashes = shard.samples.hashes[rows.samples]
    found = np.zeros(len(rows), HELD_OUT_ROW)
    found["row"], found["length"], found["hash"] = np.arange(len(rows)), rows.lengths, hashes
    free = ~np.isin(hashes, taken)
    return _lowest(found[free], rows.samples[free], count, seed)


def merged(found: HeldOut, more: HeldOut, count: int, seed: int) -> HeldOut:
    """The best `count` of the candidates of one source's shards."""
    both = np.sort(np.concatenate([found, more]), order=["shard", "row"])
    return _lowest(both, both["shard"], count, seed)


def _lowest(rows: HeldOut, copies: np.ndarray, count: int, seed: int) -> HeldOut:
    """Rows of one content with different `copies` are duplicates, of which the first is kept.

    With the same, they are the rows of one split text, and stay together.
    """
    _, firsts, contents = np.unique(rows["hash"], return_index=True, return_inverse=True)
    rows = rows[copies == copies[firsts][contents]]
    return rows[np.argsort(scrambled(rows["hash"], seed), kind="stable")[:count]]
