"""Never damaged: nothing spoiled is served, and what can be made again is."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import aios_ray
from aios_ray.cache.format import checksums, shard
from aios_ray.cache.format.manifest import DamagedManifest, manifest_key
from aios_ray.cache.format.shard import DamagedShard
from aios_ray.errors import AiosError
from aios_ray.pipeline.maintenance import collect_garbage, verify_datasets

SPOILERS = {
    "flipped": lambda lab, key: lab.flip_bit(key),
    "cut": lambda lab, key: lab.storage.put(key, lab.storage.get(key)[:-9]),
    "missing": lambda lab, key: lab.storage.delete([key]),
    "swapped": lambda lab, key: lab.storage.put(key, lab.storage.get(lab.keys("shards")[-1])),
}
HOLDING_OUT = {"path": "data/*.jsonl", "eval_rows": 4}


@pytest.fixture(autouse=True)
def fresh_node(tmp_path, monkeypatch):
    monkeypatch.setenv("AIOS_SCRATCH", str(tmp_path / "scratch"))


def drop_local_copies():
    shutil.rmtree(Path(os.environ["AIOS_SCRATCH"]) / "shards", ignore_errors=True)


@pytest.mark.parametrize("how", SPOILERS)
def test_a_spoiled_shard_is_refused_and_then_rebuilt(any_lab, how):
    any_lab.write_files()
    prepared = any_lab.prepare()
    rows, key = list(prepared.dataset), any_lab.keys("shards")[0]
    SPOILERS[how](any_lab, key)
    drop_local_copies()
    with pytest.raises(DamagedShard, match=key):
        list(aios_ray.open_dataset(prepared.dataset.key, any_lab.location))
    again = any_lab.prepare()
    assert (again.status, again.shards_built, again.shards_reused, list(again.dataset)) == (
        "built",
        1,
        2,
        rows,
    )
    assert any_lab.prepare().status == "hit"


def test_a_new_dataset_does_not_adopt_a_spoiled_shard(lab):
    lab.write_files()
    rows = lab.rows()
    lab.flip_bit(lab.keys("shards")[0])
    prepared = lab.prepare(seed=1)
    assert (prepared.shards_built, list(prepared.dataset)) == (1, rows)


def test_rot_that_leaves_the_listing_alone_is_found_by_reading(lab, monkeypatch):
    monkeypatch.setattr("aios_ray.cache.maintenance.health.stamp_of", lambda entry: 0)
    monkeypatch.setattr("aios_ray.cache.build.builder.stamp_of", lambda entry: 0)
    lab.write_files()
    rows = lab.rows()
    lab.flip_bit(lab.keys("shards")[0])
    with pytest.raises(DamagedShard):
        lab.rows()
    assert lab.rows(repair=True) == rows


def test_any_other_spoiled_file_is_made_again(lab):
    lab.write_files()
    rows = lab.rows(HOLDING_OUT)
    files = [key for key in lab.keys("datasets") if not key.endswith("last_used")]
    assert len(files) == 6
    for spoiled in [*([key] for key in [*files, *lab.keys("tokenizers")]), [*files, *lab.keys("tokenizers")]]:
        for key in spoiled:
            lab.flip_bit(key)
        assert [report["ok"] for report in verify_datasets(lab.storage, [], with_repair=False)] == [False], (
            spoiled
        )
        # A hit does not look at the bundle, which only builders read.
        assert lab.rows(HOLDING_OUT, repair=spoiled[0].endswith(".zip")) == rows
        assert [report["ok"] for report in verify_datasets(lab.storage, [], with_repair=False)] == [True], (
            spoiled
        )


def test_a_spoiled_list_of_held_out_rows_names_the_cure_that_works(lab):
    lab.write_files()
    dataset = lab.prepare(HOLDING_OUT).dataset
    lab.flip_bit(f"datasets/{dataset.key}/held_out.bin")
    with pytest.raises(DamagedShard, match="Run `aios prepare`"):
        list(aios_ray.open_dataset(dataset.key, lab.location))
    assert "Run `aios prepare`" in str(verify_datasets(lab.storage, [], with_repair=True))
    assert lab.prepare(HOLDING_OUT).shards_built == 0


@pytest.mark.parametrize("source", ["data/*.jsonl", "data"])
def test_verify_repairs_without_the_job(any_lab, source):
    any_lab.write_files()
    prepared = any_lab.prepare(source)
    rows, key = list(prepared.dataset), any_lab.keys("shards")[0]
    any_lab.storage.delete([key, *any_lab.keys("tokenizers")])
    (report,) = verify_datasets(any_lab.storage, [prepared.dataset.key[:5]], with_repair=True)
    assert (report["ok"], report["repaired"]) == (True, [any_lab.storage.url(key)])
    drop_local_copies()
    assert list(prepared.dataset) == rows


def test_without_its_source_the_message_names_the_shard(lab):
    lab.write_files()
    dataset_key, key = lab.prepare().dataset.key, lab.keys("shards")[0]
    lab.flip_bit(key)
    shutil.rmtree(lab.folder / "data")
    with pytest.raises(DamagedShard, match=f"{key} is missing or damaged.*Bring the raw data back"):
        lab.prepare(key=dataset_key)


def test_a_copied_storage_is_checked_once(lab, tmp_path, capsys):
    lab.write_files()
    lab.prepare()
    lab.location = str(shutil.copytree(lab.location, tmp_path / "copy"))
    capsys.readouterr()
    for checks in (True, False):
        assert lab.prepare().status == "hit"
        assert ("Checking" in capsys.readouterr().err) == checks


def test_a_node_downloads_a_shard_once_and_replaces_a_spoiled_copy(s3_lab, proxy, tmp_path):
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


def test_newer_formats_are_refused_by_name_and_left_alone(lab, monkeypatch):
    lab.write_files(files=1)
    with monkeypatch.context() as patch:
        patch.setattr(shard, "SHARD_FORMAT", 2)
        key = manifest_key(lab.prepare().dataset.key)
    with pytest.raises(AiosError, match=r"\.parquet has format 2, from a newer aios-ray"):
        lab.prepare(seed=1)
    newer = b'{"format": 2, "something": "else"}'
    lab.storage.put(key, newer)
    for call in (lab.prepare, lambda: collect_garbage(lab.storage, 0, None, False)):
        with pytest.raises(AiosError, match=r"manifest\.json has format 2, from a newer aios-ray"):
            call()
    assert (lab.storage.get(key), len(lab.keys("shards"))) == (newer, 1)


@pytest.mark.parametrize("name", ["../../../secret", "/secret", "tokenizer/../../x", "C:\\x"])
def test_a_manifest_cannot_point_outside(lab, name):
    lab.write_files(files=1)
    key = lab.prepare().dataset.key
    text = lab.storage.get(manifest_key(key))

    def opened(change):
        manifest = json.loads(text) | {"seal": checksums.PLACEHOLDER}
        change(manifest)
        lab.storage.put(manifest_key(key), checksums.fill_in(json.dumps(manifest).encode()))
        return aios_ray.open_dataset(key, lab.location)

    assert len(opened(lambda manifest: None)) == 20
    with pytest.raises(DamagedManifest):
        opened(lambda manifest: manifest["sources"][0]["shards"][0].update(name=name))
    with pytest.raises(DamagedManifest):
        opened(lambda manifest: manifest["files"].update({name: {"checksum": "0" * 32, "stamp": 0}}))
