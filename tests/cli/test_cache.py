import json

import pytest

from aios_ray.cli.cache import _bytes, _seconds
from aios_ray.errors import UsageError
from tests.support import aios, aios_json


def test_upkeep_from_the_command_line(lab):
    lab.write_files()
    key, other = lab.prepare().dataset.key, lab.prepare("data/0.jsonl").dataset.key
    env = {"AIOS_STORAGE": lab.location}

    listed = {
        entry["key"]: entry for entry in aios_json("cache", "ls", "--storage", lab.location)["datasets"]
    }
    assert (listed[key]["rows"], listed[key]["shards"], listed[other]["rows"]) == (60, 3, 20)
    assert listed[key]["bytes"] > listed[other]["bytes"]
    assert f"{key[:12]}  60" in aios("cache", "ls", env=env).stdout
    assert "data/*.jsonl" in aios("cache", "show", key[:6], env=env).stdout
    assert "no dataset fffffff" in aios("cache", "show", "fffffff", env=env, status=1).stderr

    shard = next(iter(lab.prepare().dataset.manifest.shards()))
    lab.flip_bit(shard)
    report = json.loads(aios("cache", "verify", "--json", env=env, status=1).stdout)
    assert [entry["damaged"] for entry in report["datasets"]] == [[lab.storage.url(shard)]] * 2
    assert "repaired" in aios("cache", "verify", "--repair", env=env).stdout

    assert f"would remove {key}" in aios("cache", "gc", "--max-size", "0", "--dry-run", env=env).stdout
    assert aios_json("cache", "rm", key[:6], env=env)["shards"] == 2
    assert aios_json("cache", "gc", "--older-than", "0s", env=env)["datasets"] == [other]
    assert lab.keys("") == []


def test_ages_and_sizes():
    assert [_seconds(age) for age in ("30d", "1.5h", "0")] == [30 * 86400, 5400, 0]
    assert [_bytes(size) for size in ("500GB", "2TiB", "1Gi", "1.5 kb", "7B")] == [
        5e11,
        2 << 40,
        1 << 30,
        1500,
        7,
    ]
    for parse, text in [
        (_seconds, "30"),
        (_seconds, "-1d"),
        (_bytes, "1,000GB"),
        (_bytes, "big"),
        (_bytes, "500"),
        (_bytes, "3 cows"),
    ]:
        with pytest.raises(UsageError):
            parse(text)
