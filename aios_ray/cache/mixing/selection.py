"""Which rows a shard gives to a dataset: the length rule, the limit, the hold-out and the seeded amount.

Nothing here depends on where shards are cut, or on a library's random numbers.
"""

from dataclasses import dataclass, field, replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from aios_ray.job.data import Overlong
from aios_ray.tokenization.tokenized import Flag, Tokenized

SELECTION_VERSION = 1
"""Part of every dataset's key. Raise it with any change that selects other rows."""

TOO_LONG = "too long"
NO_LABEL_LEFT = "no label left after truncation"
HELD_OUT = "held out"

Numbers = NDArray[np.int64]


class LengthRule(msgspec.Struct, frozen=True):
    """Each `name` is hashed into a dataset's key, so it outlives its attribute's."""

    max_seq_length: int = msgspec.field(name="max_seq_length")
    overlong: Overlong = msgspec.field(name="overlong")


class Draw(msgspec.Struct, frozen=True):
    """`taken` of a source's `population` usable rows, at random. This shard's begin at `first`."""

    seed: int
    population: int
    taken: int
    first: int

    def ranks(self, count: int) -> Numbers:
        """The places of this shard's rows in one shuffle of the whole source. The lowest are taken."""
        return shuffled(np.arange(self.first, self.first + count), self.population, self.seed)


@dataclass(frozen=True)
class Choice:
    rule: LengthRule
    samples: int | None = None
    """Only the shard's first samples, where `limit` ends in it."""
    excluded: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    """The content hashes that are held out."""
    draw: Draw | None = None
    counted_share: int = 1
    """A survey brings one in this many content hashes back, to be searched for duplicates."""


@dataclass(frozen=True)
class View:
    """The rows that a choice makes of a shard's samples."""

    samples: Numbers
    starts: Numbers
    """Among the shard's tokens."""
    lengths: Numbers
    trained: Numbers
    cut_tokens: Numbers
    cut_labels: Numbers
    """How many tokens, and how many trained ones, truncation took from each."""
    dropped: dict[str, int]
    """Samples that the shard has rows for, but the choice does not take."""

    def __len__(self) -> int:
        return len(self.samples)

    def only(self, rows: np.ndarray) -> "View":
        arrays = ("samples", "starts", "lengths", "trained", "cut_tokens", "cut_labels")
        return replace(self, **{name: getattr(self, name)[rows] for name in arrays})


def view(shard: Tokenized, choice: Choice) -> View:
    limit, overlong = choice.rule.max_seq_length, choice.rule.overlong
    sample_starts = np.cumsum(shard.lengths) - shard.lengths
    samples = np.flatnonzero(shard.lengths[: choice.samples])
    dropped = {}

    def keep(wanted: NDArray[np.bool_], reason: str) -> NDArray[np.bool_]:
        if not wanted.all():
            dropped[reason] = int((~wanted).sum())
        return wanted

    if len(choice.excluded):
        samples = samples[keep(~np.isin(shard.hashes[samples], choice.excluded), HELD_OUT)]
    if overlong == "drop":
        samples = samples[keep(shard.lengths[samples] <= limit, TOO_LONG)]
    splits = (shard.flags[samples] & Flag.TEXT.value > 0) & (overlong == "auto")
    counts = np.where(splits, -(-shard.lengths[samples] // limit), 1)
    offsets = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * limit
    samples, splits = np.repeat(samples, counts), np.repeat(splits, counts)

    starts, rests = sample_starts[samples] + offsets, shard.lengths[samples] - offsets
    lengths = np.minimum(rests, limit)
    cut = np.where(splits, 0, rests - lengths)
    before, through, uncut = _trained_before(
        shard, np.stack([starts, starts + lengths, starts + lengths + cut])
    )
    rows = View(samples, starts, lengths, through - before, cut, uncut - through, dropped)
    rows = rows.only(keep(rows.trained > 0, NO_LABEL_LEFT))
    return rows if choice.draw is None else rows.only(choice.draw.ranks(len(rows)) < choice.draw.taken)


def trained_mask(shard: Tokenized) -> NDArray[np.bool_]:
    """For each of the shard's tokens, whether it is trained."""
    edges = np.r_[0, _flat_spans(shard).reshape(-1), shard.lengths.sum()]
    return np.repeat(np.arange(len(edges) - 1) % 2 == 1, np.diff(edges))


def _flat_spans(shard: Tokenized) -> Numbers:
    return shard.spans + np.repeat(np.cumsum(shard.lengths) - shard.lengths, shard.span_counts)[:, None]


def _trained_before(shard: Tokenized, positions: Numbers) -> Numbers:
    spans = np.r_[[[0, 0]], _flat_spans(shard)]
    last = np.searchsorted(spans[:, 0], positions, "right") - 1
    return np.cumsum(spans[:, 1] - spans[:, 0])[last] - np.maximum(spans[last, 1] - positions, 0)


def scrambled(values: np.ndarray, seed: int) -> NDArray[np.uint64]:
    """A one-to-one mixing of 64-bit numbers: the finalizer of SplitMix64, on a stream chosen by `seed`."""
    mixed = values.astype(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def shuffled(positions: Numbers, population: int, seed: int) -> Numbers:
    """Where one seeded permutation of `range(population)` sends `positions`, without making all of it.

    A Feistel network permutes the next power of four; a result past the end goes through it again.
    """
    half = np.uint64(max(1, ((population - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    result = positions.astype(np.uint64)
    pending = np.arange(len(result))
    while len(pending):
        left, right = result[pending] >> half, result[pending] & mask
        for turn in range(6):
            left, right = right, left ^ (scrambled(right, 6 * seed + turn) & mask)
        result[pending] = (left << half) | right
        pending = pending[result[pending] >= population]
    return result.astype(np.int64)
