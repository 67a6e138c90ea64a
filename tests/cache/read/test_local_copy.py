from concurrent.futures import ThreadPoolExecutor

import pytest

import aios_ray


@pytest.fixture(autouse=True)
def fresh_node(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOS_SCRATCH", str(tmp_path / "scratch"))


def test_a_node_downloads_a_shard_once_and_replaces_a_damaged_copy(s3_lab, proxy, tmp_path):
    s3_lab.write_files()
    key = s3_lab.prepare().dataset.key

    def downloads_of_readers():
        proxy.requests.clear()
        with ThreadPoolExecutor(4) as pool:
            read = list(pool.map(lambda _: list(aios_ray.open_dataset(key, s3_lab.location)), range(4)))
        return read, sum(path.endswith(".parquet") for _, path in proxy.requests)

    read, downloads = downloads_of_readers()
    assert downloads == 3
    copy = next((tmp_path / "scratch/shards").iterdir())
    copy.write_bytes(copy.read_bytes().replace(b"PAR1", b"PAR2", 1))
    assert downloads_of_readers() == (read, 1)


def test_local_copies_stay_within_their_size(s3_lab, tmp_path, monkeypatch):
    s3_lab.write_files(files=6)
    dataset = s3_lab.prepare().dataset
    room = 2.5 * max(entry.size for entry in s3_lab.storage.entries("shards"))
    monkeypatch.setenv("AIOS_LOCAL_COPY_GB", str(room / 1e9))
    assert len(list(dataset)) == 120
    sizes = [path.stat().st_size for path in (tmp_path / "scratch/shards").iterdir()]
    assert len(sizes) == 2
    assert sum(sizes) <= room
