"""A dataset is built once, and whole, when builders run together, are killed, or lose their storage."""

import json
import subprocess
import sys

import pytest

from aios_ray.cache.build import leases
from aios_ray.storage import StorageError, bucket
from tests.cache.build.killed import run_killed
from tests.cache.chaos import Chaos
from tests.support import aios_json, need
from tests.support.lab import Lab, chats
from tests.support.servers import wait_until


def clean_rows(lab):
    return Lab(lab.folder, str(lab.folder / "clean")).rows()


def test_simultaneous_jobs_tokenize_once(any_lab, tmp_path):
    any_lab.write_files()
    any_lab.write("other.jsonl", chats(1, seed=9))
    any_lab.prepare("other.jsonl")
    job = any_lab.job_file()
    command = [sys.executable, "-m", "aios_ray", "prepare", job, "--json"]
    logs = [tmp_path / f"{n}.log" for n in range(3)]
    # They start behind one lease, so that they really meet. The last wants other rows of the same shards.
    with leases.holding(any_lab.storage, leases.GC, {"doing": "something slow"}):
        jobs = [
            subprocess.Popen([*command, f"data.seed={seed}"], stdout=subprocess.PIPE, stderr=log.open("w"))
            for seed, log in zip((1, 1, 2), logs, strict=True)
        ]
        wait_until(lambda: all("Waiting for process" in log.read_text() for log in logs), "the jobs to meet")
    results = [json.loads(job.communicate()[0]) for job in jobs]
    assert sum(result["shards_built"] for result in results) == 3
    assert sorted(result["status"] for result in results) == ["built", "built", "hit"]
    assert sum("something slow" in log.read_text() for log in logs) == 2
    assert any_lab.keys("leases") == []


def test_the_lease_shows_the_builders_progress(lab, monkeypatch):
    lab.write_files()
    statuses, holding = [], leases.holding
    monkeypatch.setattr(
        leases, "holding", lambda s, n, status: (statuses.append(status), holding(s, n, status))[1]
    )
    seen = []
    monkeypatch.setattr("aios_ray.console.note", lambda text: statuses and seen.append(statuses[0]["doing"]))
    lab.prepare()
    assert any(doing.startswith("tokenizing, ") and doing.endswith(" left") for doing in seen)


def test_a_killed_builder_is_replaced_and_its_shards_are_kept(s3_lab):
    s3_lab.write_files(files=6)
    s3_lab.prepare("data/0.jsonl")
    assert run_killed(8, "prepare", s3_lab.job_file())
    finished = len(s3_lab.keys("shards"))
    assert 1 < finished < 6
    prepared = s3_lab.prepare()
    assert (prepared.status, prepared.shards_reused, prepared.shards_built) == (
        "built",
        finished,
        6 - finished,
    )
    assert list(prepared.dataset) == clean_rows(s3_lab)


@pytest.mark.parametrize("fault", ["500", "no answer", "answer lost"])
def test_a_store_that_fails_midway(s3_lab, proxy, monkeypatch, fault):
    monkeypatch.setattr(bucket, "_PAUSES_SECONDS", (0.01,))
    s3_lab.write_files(files=4)

    def from_the_third_shard(method, path):
        shards = {path for verb, path in proxy.requests if verb == "PUT" and path.endswith(".parquet")}
        return fault if len(shards) > 2 and path.endswith(".parquet") else None

    proxy.fault = from_the_third_shard
    with pytest.raises(StorageError, match=r"Cannot write .*\.parquet"):
        s3_lab.prepare()
    proxy.fault = lambda method, path: None
    assert s3_lab.keys("datasets") == []
    prepared = s3_lab.prepare()
    assert (prepared.shards_reused >= 2, list(prepared.dataset)) == (True, clean_rows(s3_lab))


def test_a_full_disk(lab, tmp_path):
    own_mounts = ["unshare", "--map-root-user", "--mount"]
    need(
        sys.platform == "linux" and not subprocess.run([*own_mounts, "true"]).returncode,
        "this test mounts a disk: run it on Linux, as root or with user namespaces",
    )
    lab.write_files(files=12, rows=200)
    expected = lab.prepare().as_json()
    (disk := tmp_path / "disk").mkdir()
    script = """
        disk=$1; shift
        mount -t tmpfs -o size=80k tmpfs "$disk"
        "$@" && exit 9
        mount -o remount,size=10m "$disk"
        "$@"
    """
    command = [sys.executable, "-m", "aios_ray", "prepare", lab.job_file(), f"storage={disk}", "--json"]
    done = subprocess.run(
        [*own_mounts, "sh", "-c", script, "sh", disk, *command], capture_output=True, text=True
    )
    assert "No space left on device. Free some space" in done.stderr
    result = json.loads(done.stdout)
    assert 0 < result["shards_reused"] < 12
    assert [result[name] for name in ("key", "tokens")] == [expected[name] for name in ("key", "tokens")]


def test_read_only_credentials_get_hits(minio, s3, tmp_path):
    import boto3

    lab = Lab(tmp_path, s3)
    lab.write_files()
    key = lab.prepare().dataset.key
    policy = {
        "Version": "2012-10-17",
        "Statement": [
            {"Effect": "Allow", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": ["arn:aws:s3:::*"]}
        ],
    }
    granted = boto3.client(
        "sts", endpoint_url=minio.env["AWS_ENDPOINT_URL"], region_name="us-east-1"
    ).assume_role(
        RoleArn="arn:aws:iam::000000000000:role/reader", RoleSessionName="reader", Policy=json.dumps(policy)
    )["Credentials"]
    reader = {
        "AWS_ACCESS_KEY_ID": granted["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": granted["SecretAccessKey"],
        "AWS_SESSION_TOKEN": granted["SessionToken"],
        "AIOS_SCRATCH": str(tmp_path / "reader"),
    }
    before = sorted(lab.storage.entries())
    assert aios_json("prepare", lab.job_file(), env=reader)["status"] == "hit"
    assert aios_json("inspect", lab.job_file(key=key), env=reader)["key"] == key
    assert sorted(lab.storage.entries()) == before


def test_a_hit_makes_no_request_for_a_shard(s3_lab, proxy):
    s3_lab.write_files(files=30, rows=2)
    s3_lab.prepare()
    proxy.requests.clear()
    assert s3_lab.prepare().status == "hit"
    assert [method for method, _ in proxy.requests] == ["GET", "PUT", "GET", "GET", "GET"]


@pytest.mark.parametrize("kind", ["lab", "s3_lab"])
def test_any_order_of_events_ends_in_the_rows_of_a_clean_build(request, kind):
    lab = request.getfixturevalue(kind)
    chaos = Chaos(lab, seed=len(kind), proxy=request.getfixturevalue("proxy") if kind == "s3_lab" else None)
    for _ in range(40):
        chaos.step()
    chaos.finish()
    assert chaos.faults.total() >= 5
