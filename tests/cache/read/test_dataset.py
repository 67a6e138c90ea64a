import pickle

import pytest

import aios_ray


def test_a_dataset_is_a_sequence(lab):
    lab.write_files(files=4, rows=25)
    everything = lab.rows()
    dataset = aios_ray.open_dataset(lab.prepare().dataset.key[:6], lab.location)
    assert [dataset[n] for n in (99, 0, -1, 40)] == [everything[n] for n in (99, 0, -1, 40)]
    assert pickle.loads(pickle.dumps(dataset))[7] == everything[7]
    assert dataset.place(26) == f"{lab.folder / 'data/1.jsonl'}, line 2"
    assert len(aios_ray.open_dataset(dataset.key, lab.location, "eval")) == 0
    with pytest.raises(IndexError):
        dataset[100]
