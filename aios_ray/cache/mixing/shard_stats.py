"""The statistics of a shard, which go to the driver instead of its rows."""

from collections import Counter
from typing import NamedTuple

import msgspec
import numpy as np

from aios_ray.cache.format.shard import Shard
from aios_ray.cache.mixing.selection import Selection, select_rows
from aios_ray.tokenization.tokenized import NOTHING_TO_TRAIN, Flag

SHOWN_BAD_SAMPLES = 5
CUT_ANSWER = "cut_answer"
STATS_SECONDS = 0.01
"""Roughly how long the statistics of one stored shard take. This only decides where the tasks run."""


class SampleLocation(NamedTuple):
    """Where a sample is in its piece: the part, and the line, row or record in that part."""

    part: int
    position: int


class Finding(NamedTuple):
    """How many rows have one of the audit's problems, and where the first is."""

    rows: int
    example: SampleLocation


class BadSample(NamedTuple):
    location: SampleLocation
    reason: str
    detail: str


class ShardStats(msgspec.Struct, frozen=True):
    """The statistics of the rows that a selection takes from one shard."""

    samples: int
    rows: int
    tokens: int
    trained_tokens: int
    truncated: int
    dropped: dict[str, int]
    """How many samples gave no row, by reason."""
    bad: int
    """How many of the dropped samples count against `max_bad_fraction`."""
    bad_samples: list[BadSample]
    histogram: list[int]
    """Entry `n` counts the rows of more than `2**(n-1)` tokens, and at most `2**n`."""
    findings: dict[str, Finding]
    hashes: bytes
    """The content hashes of the rows' samples, or a share of them, for the search for duplicates."""


def stats_of(shard: Shard, selection: Selection) -> ShardStats:
    samples, rows = shard.samples, select_rows(shard.samples, selection)
    count = len(samples.lengths[: selection.samples])
    dropped = {n: drop for n, drop in samples.dropped.items() if n < count}
    bad = [n for n, drop in dropped.items() if drop.reason != NOTHING_TO_TRAIN]

    flags = samples.flags[rows.samples]
    flagged = {str(flag.name).lower(): flags & flag.value > 0 for flag in Flag if flag is not Flag.TEXT}
    flagged[CUT_ANSWER] = (rows.cut_labels > 0) & (flags & Flag.TEXT.value == 0)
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
            name: Finding(int(mask.sum()), location_of(shard, rows.samples[mask.argmax()]))
            for name, mask in flagged.items()
            if mask.any()
        },
        hashes=hashes[hashes % np.uint64(selection.hash_modulus) == 0].tobytes(),
    )


def location_of(shard: Shard, sample: int) -> SampleLocation:
    return SampleLocation(int(shard.parts[sample]), int(shard.positions[sample]))
