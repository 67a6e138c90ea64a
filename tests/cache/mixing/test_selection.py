import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aios_ray.cache.format.shard import DamagedShard, Shard
from aios_ray.cache.mixing.selection import Choice, LengthRule, shuffled, trained_mask, view
from aios_ray.sources.samples import Bad
from aios_ray.tokenization.tokenized import Flag, Tokenized

SAMPLES = st.lists(st.tuples(st.lists(st.booleans(), max_size=14), st.booleans()), max_size=8)


def tokenized(samples):
    """Each sample is the mask of its trained tokens, and whether it is a text. Tokens count up from 0."""
    masks = [[True] * len(mask) if is_text else mask for mask, is_text in samples]
    spans = [np.flatnonzero(np.diff(np.r_[0, mask, 0])).reshape(-1, 2) for mask in masks]
    return masks, Tokenized(
        tokens=np.arange(sum(map(len, masks)), dtype=np.uint32),
        spans=np.concatenate([np.empty((0, 2), np.int64), *spans]),
        lengths=np.array(list(map(len, masks)), np.int64),
        span_counts=np.array(list(map(len, spans)), np.int64),
        hashes=np.arange(len(masks), dtype=np.uint64),
        flags=np.array([Flag.TEXT * is_text for _, is_text in samples], np.uint8),
        dropped={n: Bad("why", "détail") for n, mask in enumerate(masks) if not mask},
    )


@given(
    SAMPLES, st.integers(2, 6), st.sampled_from(["auto", "truncate", "drop"]), st.none() | st.integers(1, 8)
)
def test_the_length_rule_agrees_with_a_plain_loop(samples, length, overlong, limit):
    masks, shard = tokenized(samples)
    expected, start = [], 0
    for number, (mask, (_, is_text)) in enumerate(zip(masks[:limit], samples, strict=False)):
        pairs = list(enumerate(mask, start))
        start += len(mask)
        if number != 3 and not (overlong == "drop" and len(pairs) > length):
            offsets = range(0, len(pairs), length) if is_text and overlong == "auto" else [0]
            parts = [pairs[n : n + length] for n in offsets]
            expected += [row for row in parts if any(trained for _, trained in row)]

    rows = view(shard, Choice(LengthRule(length, overlong), limit, excluded=np.array([3], np.uint64)))
    trained = trained_mask(shard)
    found = [
        [(n, trained[n]) for n in range(s, s + size)]
        for s, size in zip(rows.starts, rows.lengths, strict=True)
    ]
    assert found == expected
    assert rows.trained.tolist() == [sum(t for _, t in row) for row in expected]


@given(SAMPLES)
def test_a_shard_reads_back_as_it_was_written(samples):
    _, written = tokenized(samples)
    shard = Shard.of("name", written, [(0, n + 1) for n in range(len(samples))], [len(samples)])
    read = Shard.decoded(shard.encoded(), "url", "name", shard.header.digest)
    np.testing.assert_equal(vars(read.samples), vars(written))
    assert (read.header, read.places.tolist()) == (shard.header, list(range(1, len(samples) + 1)))


def test_every_flipped_bit_and_every_cut_is_noticed():
    data = Shard.of(
        "name", tokenized([([False, True], False), ([], False)])[1], [(0, 1), (0, 2)], [2]
    ).encoded()
    for position in range(len(data)):
        flipped = bytearray(data)
        flipped[position] ^= 1 << position % 8
        for spoiled in (bytes(flipped), data[:position]):
            with pytest.raises(DamagedShard):
                Shard.decoded(spoiled, "url", "name")
    with pytest.raises(DamagedShard, match="other rows"):
        Shard.decoded(data, "url", "another name")


@given(st.integers(1, 3000), st.integers(0, 2**63 - 1))
def test_the_shuffle_is_a_permutation(population, seed):
    assert sorted(shuffled(np.arange(population), population, seed)) == list(range(population))


def test_the_shuffle_is_even():
    taken = sum(shuffled(np.arange(50), 50, seed) < 10 for seed in range(1000))
    assert taken.min() > 150
    assert taken.max() < 250


def test_the_shuffle_never_changes():
    """Stored manifests rely on it. Another result needs another SELECTION_VERSION."""
    assert shuffled(np.arange(10), 10, 42).tolist() == [4, 5, 1, 8, 0, 7, 6, 3, 2, 9]
