import numpy as np
import pytest
from hypothesis import given

from aios_ray.cache.format.shard import DamagedShard, Shard
from tests.cache.samples import SAMPLES, tokenized


@given(SAMPLES)
def test_a_shard_reads_back_as_it_was_written(samples):
    _, written = tokenized(samples)
    shard = Shard.of("name", written, [(0, n + 1) for n in range(len(samples))], [len(samples)])
    read = Shard.decoded(shard.encoded(), "url", "name", shard.header.digest)
    np.testing.assert_equal(vars(read.samples), vars(written))
    assert (read.header, read.positions.tolist()) == (shard.header, list(range(1, len(samples) + 1)))


def test_every_flipped_bit_and_every_cut_is_noticed():
    data = Shard.of(
        "name", tokenized([([False, True], False), ([], False)])[1], [(0, 1), (0, 2)], [2]
    ).encoded()
    for position in range(len(data)):
        flipped = bytearray(data)
        flipped[position] ^= 1 << position % 8
        for damaged in (bytes(flipped), data[:position]):
            with pytest.raises(DamagedShard):
                Shard.decoded(damaged, "url", "name")
    with pytest.raises(DamagedShard, match="other rows"):
        Shard.decoded(data, "url", "another name")
