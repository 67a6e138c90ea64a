"""Seeded randomness of our own. NumPy's generators may change between releases, and a resumed run may not."""

import numpy as np
import xxhash
from numpy.typing import NDArray

from aios_ray.cache.mixing.selection import scrambled


def derive_seed(*numbers: int) -> int:
    """Return one 64-bit seed that depends on all of `numbers`."""
    return xxhash.xxh3_64_intdigest(",".join(map(str, numbers)).encode())


def random_uint64(count: int, seed: int) -> NDArray[np.uint64]:
    """Return `count` random numbers, all distinct."""
    return scrambled(np.arange(count), seed)


def permutation(count: int, seed: int) -> NDArray[np.int64]:
    return np.argsort(random_uint64(count, seed))


def interleaving(sources: NDArray[np.int64], seed: int) -> NDArray[np.int64]:
    """Return a shuffled order of items in which every contiguous part holds each source in proportion.

    The n items of a source go one into each n-th of the order, at a random position within it.
    """
    positions = np.empty(len(sources))
    for source in np.unique(sources).tolist():
        members = np.flatnonzero(sources == source)
        count = len(members)
        jitter = random_uint64(count, derive_seed(seed, source, 0)) / 2.0**64
        positions[members] = (permutation(count, derive_seed(seed, source, 1)) + jitter) / count
    return np.argsort(positions, kind="stable")
