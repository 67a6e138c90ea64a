"""The small summary of a shard that goes to the driver in place of its rows."""

from collections import Counter
from typing import NamedTuple

import msgspec
import numpy as np

from aios_ray.cache.format.shard import Shard
from aios_ray.cache.mixing.selection import Choice, view
from aios_ray.tokenization.tokenized import NOTHING_TO_TRAIN, Flag

SHOWN_BAD_SAMPLES = 5
CUT_ANSWER = "cut_answer"


class SampleLocation(NamedTuple):
    """A sample's place in its piece."""

    part: int
    place: int


class Finding(NamedTuple):
    rows: int
    example: SampleLocation


class BadSample(NamedTuple):
    spot: SampleLocation
    reason: str
    detail: str


class ShardStats(msgspec.Struct, frozen=True):
    samples: int
    rows: int
    tokens: int
    trained_tokens: int
    truncated: int
    dropped: dict[str, int]
    bad: int
    bad_samples: list[BadSample]
    histogram: list[int]
    """Entry `n` counts the rows of more than `2**(n-1)` tokens, and at most `2**n`."""
    findings: dict[str, Finding]
    hashes: bytes


def stats_of(shard: Shard, choice: Choice) -> ShardStats:
    samples, rows = shard.samples, view(shard.samples, choice)
    count = len(samples.lengths[: choice.samples])
    dropped = {n: drop for n, drop in samples.dropped.items() if n < count}
    bad = [n for n, drop in dropped.items() if drop.reason != NOTHING_TO_TRAIN]

    flags = samples.flags[rows.samples]
    found = {str(flag.name).lower(): flags & flag.value > 0 for flag in Flag if flag is not Flag.TEXT}
    found[CUT_ANSWER] = (rows.cut_labels > 0) & (flags & Flag.TEXT.value == 0)
    hashes = samples.hashes[np.unique(rows.samples)]
    return ShardStats(
        samples=count,
        rows=len(rows),
        tokens=int(rows.lengths.sum()),
        trained_tokens=int(rows.trained.sum()),
        truncated=int((rows.cut_tokens > 0).sum()),
        dropped=dict(Counter(drop.reason for drop in dropped.values())) | rows.dropped,
        bad=len(bad),
        bad_samples=[BadSample(location_of(shard, n), *dropped[n]) for n in bad[:SHOWN_BAD_SAMPLES]],
        histogram=np.bincount(np.ceil(np.log2(rows.lengths)).astype(np.int64)).tolist(),
        findings={
            name: Finding(int(where.sum()), location_of(shard, rows.samples[where.argmax()]))
            for name, where in found.items()
            if where.any()
        },
        hashes=hashes[hashes % np.uint64(choice.counted_share) == 0].tobytes(),
    )


def location_of(shard: Shard, sample: int) -> SampleLocation:
    return SampleLocation(int(shard.parts[sample]), int(shard.places[sample]))
