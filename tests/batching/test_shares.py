import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from aios_ray.batching.batch import Batch
from aios_ray.batching.packing import pack
from aios_ray.batching.shares import share
from aios_ray.cache.rows import Rows

LENGTHS = st.lists(st.integers(1, 20), min_size=1, max_size=40).map(np.array)


@given(LENGTHS)
def test_packing_keeps_rows_whole_and_within_the_limit(lengths):
    order, bounds = pack(lengths, 20)
    assert sorted(order) == list(range(len(lengths)))
    filled = np.add.reduceat(lengths[order], bounds[:-1])
    assert filled.max() <= 20
    assert np.count_nonzero(filled <= 10) <= 1


@given(LENGTHS, st.integers(1, 5), st.integers(1, 4), st.booleans())
def test_each_label_is_predicted_once_from_its_own_row(lengths, workers, micro_sequences, one_line):
    # Tokens count up from 1, and all are marked as trained, even the first of each row.
    total, starts = lengths.sum(), np.cumsum(lengths) - lengths
    rows = Rows(np.arange(1, total + 1, dtype=np.uint32), np.ones(total, bool), starts, lengths)
    order, bounds = pack(lengths, 20)
    batch = Batch.empty(lengths[order], bounds)
    batch.fill(np.arange(len(order)), rows, order)

    shares = [share(batch, rank, workers, micro_sequences, one_line) for rank in range(workers)]

    assert len({len(passes) for passes in shares}) == 1
    targets = []
    for micro in (micro for passes in shares for micro in passes):
        assert micro.input_ids.size <= 20 * micro_sequences
        assert (micro.input_ids.flat[micro.positions] == micro.targets - 1).all()
        row_starts = starts[np.searchsorted(starts, micro.targets - 1, "right") - 1]
        assert (micro.position_ids.flat[micro.positions] == micro.targets - 2 - row_starts).all()
        targets += micro.targets.tolist()
    assert sorted(targets) == sorted(set(range(1, total + 1)) - set(starts + 1))
