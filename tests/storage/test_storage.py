from concurrent.futures import ThreadPoolExecutor

import pytest

from aios_ray.storage import Changed, Missing, StorageError, open_storage


@pytest.fixture
def storage(location):
    return open_storage(location)


def test_write_read_list_move_delete(storage, tmp_path):
    (tmp_path / "file").write_bytes(b"from a file")
    storage.put("a/b/é ü+%20.bin", b"0123456789")
    storage.put("a/c", tmp_path / "file")
    storage.put("ab", b"")
    assert storage.get_range("a/b/é ü+%20.bin", 2, 5) == b"234"
    assert sorted((entry.key, entry.size) for entry in storage.entries("a")) == [
        ("a/b/é ü+%20.bin", 10),
        ("a/c", 11),
    ]
    assert (storage.folders(), storage.folders("a"), storage.folders("none")) == (["a"], ["b"], [])
    storage.move("a/c", "d/e")
    storage.download("d/e", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == b"from a file"
    storage.delete_folder("a")
    storage.delete(["never-there"])
    assert sorted(entry.key for entry in storage.entries()) == ["ab", "d/e"]
    assert (storage.head("a/c"), storage.find("a/c"), storage.head("d")) == (None, None, None)
    with pytest.raises(Missing):
        storage.get("a/c")


def test_put_if_absent_has_one_winner(storage):
    for race in range(5):
        with ThreadPoolExecutor(8) as pool:
            won = list(pool.map(storage.create, [f"race/{race}"] * 8, [bytes([n]) for n in range(8)]))
        assert sum(won) == 1
        assert storage.get(f"race/{race}") == bytes([won.index(True)])
    assert len(list(storage.entries())) == 5


def test_a_read_notices_a_change(storage):
    storage.put("a", b"one")
    etag = storage.head("a").etag
    assert storage.get_range("a", 0, 3, etag) == b"one"
    storage.put("a", b"two")
    with pytest.raises(Changed):
        storage.get_range("a", 0, 3, etag)


@pytest.mark.parametrize("key", ["../out", "a/../../out", "/out", "a\\..\\..\\out"])
def test_keys_stay_inside(storage, key):
    with pytest.raises(StorageError, match="outside the storage"):
        storage.put(key, b"")


def test_a_tilde_that_names_no_user_is_part_of_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert open_storage("~nobody-here/x").uri == str(tmp_path / "~nobody-here/x")
