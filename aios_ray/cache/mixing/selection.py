"""Which rows a shard gives to a dataset: the length rule, the limit, the hold-out and the seeded amount.

Nothing here depends on where shards are cut, or on a library's random numbers.
"""

from dataclasses import dataclass, field, replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from aios_ray.cache.format.keys import LengthRule
from aios_ray.tokenization.tokenized import Flag, Tokenized

TOO_LONG = "too long"
NO_LABEL_LEFT = "no label left after truncation"
HELD_OUT = "held out"

Numbers = NDArray[np.int64]


class Subsample(msgspec.Struct, frozen=True):
    """A seeded sample of `size` among a source's `population` usable rows: its partial pass."""

    seed: int
    population: int
    size: int
    first_row: int
    """The position of this shard's first row among the population."""

    def ranks(self, count: int) -> Numbers:
        """Return the positions of this shard's `count` rows in the source's shuffle. The lowest are taken."""
        return shuffled(np.arange(self.first_row, self.first_row + count), self.population, self.seed)


@dataclass(frozen=True)
class Selection:
    """The rules that select rows from one shard."""

    rule: LengthRule
    samples: int | None = None
    """How many of the shard's samples count, if the source's `limit` ends in it."""
    excluded: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    """The content hashes that are held out."""
    subsample: Subsample | None = None
    hash_modulus: int = 1
    """`ShardStats.hashes` keeps the content hashes that this divides, for the search for duplicates."""


@dataclass(frozen=True)
class SelectedRows:
    """The rows that a selection takes from a shard. Each array has one value for each row."""

    samples: Numbers
    """The sample that each row comes from. A split text gives several rows."""
    starts: Numbers
    """Where each row starts among the shard's tokens."""
    lengths: Numbers
    trained: Numbers
    """How many of each row's tokens are trained."""
    cut_tokens: Numbers
    cut_labels: Numbers
    """How many tokens, and how many trained ones, truncation took from each row."""
    dropped: dict[str, int]
    """How many tokenized samples the selection leaves out, by reason."""

    def __len__(self) -> int:
        return len(self.samples)

    def subset(self, rows: np.ndarray) -> "SelectedRows":
        """Return the rows that a mask or an array of positions picks."""
        arrays = ("samples", "starts", "lengths", "trained", "cut_tokens", "cut_labels")
        return replace(self, **{name: getattr(self, name)[rows] for name in arrays})


def select_rows(shard: Tokenized, selection: Selection) -> SelectedRows:
    """Apply the limit, the hold-out, the length rule and the subsample to a shard, in that order."""
    limit, overlong = selection.rule.max_seq_length, selection.rule.overlong
    sample_starts = np.cumsum(shard.lengths) - shard.lengths
    samples = np.flatnonzero(shard.lengths[: selection.samples])
    dropped = {}

    def keep(wanted: NDArray[np.bool_], reason: str) -> NDArray[np.bool_]:
        if not wanted.all():
            dropped[reason] = int((~wanted).sum())
        return wanted

    if len(selection.excluded):
        samples = samples[keep(~np.isin(shard.hashes[samples], selection.excluded), HELD_OUT)]
    if overlong == "drop":
        samples = samples[keep(shard.lengths[samples] <= limit, TOO_LONG)]
    # A long text is split into rows of `limit` tokens. Any other sample is one row, truncated.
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
    rows = SelectedRows(samples, starts, lengths, through - before, cut, uncut - through, dropped)
    rows = rows.subset(keep(rows.trained > 0, NO_LABEL_LEFT))
    subsample = selection.subsample
    return rows if subsample is None else rows.subset(subsample.ranks(len(rows)) < subsample.size)


def trained_mask(shard: Tokenized) -> NDArray[np.bool_]:
    """Return whether each of the shard's tokens is trained."""
    edges = np.r_[0, _flat_spans(shard).reshape(-1), shard.lengths.sum()]
    return np.repeat(np.arange(len(edges) - 1) % 2 == 1, np.diff(edges))


def _flat_spans(shard: Tokenized) -> Numbers:
    """Return the trained spans as positions among the shard's tokens, not each sample's."""
    return shard.spans + np.repeat(np.cumsum(shard.lengths) - shard.lengths, shard.span_counts)[:, None]


def _trained_before(shard: Tokenized, positions: Numbers) -> Numbers:
    """Count the shard's trained tokens before each of `positions`."""
    spans = np.r_[[[0, 0]], _flat_spans(shard)]
    last = np.searchsorted(spans[:, 0], positions, "right") - 1
    return np.cumsum(spans[:, 1] - spans[:, 0])[last] - np.maximum(spans[last, 1] - positions, 0)


def scrambled(values: np.ndarray, seed: int) -> NDArray[np.uint64]:
    """Mix 64-bit numbers one-to-one, by the finalizer of SplitMix64 on a stream chosen by `seed`."""
    mixed = values.astype(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def shuffled(positions: Numbers, population: int, seed: int) -> Numbers:
    """Return where a seeded permutation of `range(population)` sends `positions`, without making all of it.

    A Feistel network permutes the next power of four; a result past the end goes through it again.
    """
    half = np.uint64(max(1, ((population - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    result = positions.astype(np.uint64)
    pending = np.arange(len(result))
    while len(pending):
        left, right = result[pending] >> half, result[pending] & mask
        for round_number in range(6):
            left, right = right, left ^ (scrambled(right, 6 * seed + round_number) & mask)
        result[pending] = (left << half) | right
        pending = pending[result[pending] >= population]
    return result.astype(np.int64)
