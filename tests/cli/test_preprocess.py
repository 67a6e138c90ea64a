import json

import pytest

from aios_ray import open_dataset
from tests.cli import in_process
from tests.sources.support import contents, write
from tests.support import SMOLLM2, aios, aios_json, chat, downloaded, write_job, write_jsonl


@pytest.mark.parametrize("group", [[], ["hrm-hf"]])
def test_blocks_by_hand(tmp_path, group):
    write(tmp_path / "Ünï" / "a.txt", "one\ncafé\ntwo\nthree\n")
    command = [*group, "preprocess-dataset", tmp_path / "Ünï"]
    # As on a Windows console whose code page lacks the folder's name.
    done = aios(*command, "--block-size", 2, "--ascii-only", env={"PYTHONIOENCODING": "ascii"})
    assert "3 samples in 2 blocks, the last of 1" in done.stdout
    assert "Dropped 1 sample" in done.stderr
    assert aios_json(*command)["status"] == "current"
    assert aios_json(*command, "--overwrite").items() >= {"total_samples": 4, "total_blocks": 1}.items()


def test_failures(tmp_path):
    message = f"Dataset validation failed: Failed to preprocess dataset: No samples found in {tmp_path}"
    assert message in aios("preprocess-dataset", tmp_path, status=1).stderr
    assert contents(tmp_path) == {}
    assert "does not exist" in aios("preprocess-dataset", tmp_path / "none", status=1).stderr
    assert "--block-size" in aios("preprocess-dataset", tmp_path, "--block-size", 0, status=2).stderr


def test_a_single_file_needs_no_blocks(tmp_path):
    path = write(tmp_path / "a.txt", "one")
    assert "needs no blocks" in aios("preprocess-dataset", path).stdout
    assert contents(tmp_path) == {"a.txt": b"one"}


def test_a_job_gets_the_same_rows_through_blocks_and_in_place(tmp_path):
    records = [chat(f"question {number}", "two\nlines") for number in range(200)]
    write_jsonl(tmp_path / "data" / "a.jsonl", records[:100])
    write(tmp_path / "data" / "b.json", json.dumps([*records[100:], chat("no answer")]))
    write(tmp_path / "data" / "c.txt", "a text\n\n{another}\n")
    job = write_job(tmp_path, tokenizer={"name_or_path": downloaded(SMOLLM2)}, data={"sources": ["data"]})
    in_place = in_process.aios_json("prepare", job, "--no-auto-preprocess")
    assert not (tmp_path / "data" / "raw").exists()
    done = aios("prepare", job, "--json")
    assert f"{tmp_path / 'data' / 'raw' / 'b.json'}, record 101" in done.stderr
    first, second = (
        open_dataset(result["key"], storage=str(tmp_path / "storage"))
        for result in (in_place, json.loads(done.stdout))
    )
    assert len(first) == len(second) == 202
    assert all(first[number] == second[number] for number in range(202))
    assert in_process.aios_json("prepare", job)["status"] == "hit"
