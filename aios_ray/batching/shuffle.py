"""Seeded randomness of our own. NumPy's generators may change between releases, and a resumed run may not."""

import numpy as np
import xxhash
from numpy.typing import NDArray

from aios_ray.cache.mixing.selection import scrambled


def mixed(*numbers: int) -> int:
    """One 64-bit seed that depends on all of `numbers`."""
    return xxhash.xxh3_64_intdigest(",".join(map(str, numbers)).encode())


def noise(count: int, seed: int) -> NDArray[np.uint64]:
    """Random numbers, all distinct."""
    return scrambled(np.arange(count), seed)


def permutation(count: int, seed: int) -> NDArray[np.int64]:
    return np.argsort(noise(count, seed))


def interleaving(sources: NDArray[np.int64], seed: int) -> NDArray[np.int64]:
    """A shuffled order of items in which every stretch holds each source in proportion.

    The n items of a source are dealt one into each n-th of the order, at a random place within it.
    """
    places = np.empty(len(sources))
    for source in np.unique(sources).tolist():
        members = np.flatnonzero(sources == source)
        count = len(members)
        jitter = noise(count, mixed(seed, source, 0)) / 2.0**64
        places[members] = (permutation(count, mixed(seed, source, 1)) + jitter) / count
    return np.argsort(places, kind="stable")
