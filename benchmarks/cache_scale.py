"""How the cache grows: requests of a hit, 100,000 shards, 20,000 tiny files, and ten times the input.

Usage: scripts/isolate python -m benchmarks.cache_scale
"""

import json
import os
import re
import tempfile
from pathlib import Path

import msgspec

import aios_ray
from aios_ray.batching.plan import count_steps
from aios_ray.cache.format import keys
from aios_ray.cache.format.manifest import fingerprint_of, manifest_key
from aios_ray.cache.format.shard import DamagedShard, Shard
from aios_ray.cache.read.dataset import Dataset
from aios_ray.job import TrainSettings
from aios_ray.storage import open_storage
from benchmarks.inputs import write_conversations
from benchmarks.measure import Measured, Target, conclude, measure
from tests.support import OLMO2, servers, write_job
from tests.support.lab import Lab, chats
from tests.support.proxy import proxied

SHARDS = 100_000
TINY_FILES = 20_000
OPEN = "import sys, aios_ray; print(len(aios_ray.open_dataset(*sys.argv[1:])))"


def aios(*arguments: object) -> tuple[dict, Measured]:
    run = measure("-m", "aios_ray", *arguments, "--json")
    return json.loads(run.output), run


def tiny_files(folder: Path) -> list[Target]:
    """The files and the storage are both on MinIO. The proxy in front of it counts what arrives."""
    with servers.minio(folder) as minio, proxied(minio) as proxy:
        os.environ.update(minio.env)
        raw = open_storage(f"s3://{minio.bucket}/raw")
        for number, record in enumerate(chats(TINY_FILES)):
            raw.put(f"{number:05}.jsonl", json.dumps(record).encode())
        os.environ["AWS_ENDPOINT_URL"] = proxy.url
        job = Lab(folder / "lab", f"s3://{minio.bucket}/cache").job_file(raw.uri, executor="direct")
        built, _ = aios("prepare", job)
        proxy.requests.clear()
        assert aios("prepare", job)[0]["status"] == "hit"
        listings = sum("prefix=raw" in path for _, path in proxy.requests)
        others = len(proxy.requests) - listings
        raw.put("10000-new.jsonl", json.dumps(chats(1, seed=1)[0]).encode())
        added, _ = aios("prepare", job)
    print(f"{TINY_FILES:,} tiny files: a hit lists them in {listings} requests")
    return [
        Target("tiny files, shards", built["shards_built"], most=TINY_FILES / 100),
        Target("tiny files, shards that a new one redoes", added["shards_built"], most=3),
        Target("tiny files, other requests of a hit", others, most=6),
    ]


def ten_times(folder: Path) -> tuple[list[Target], str]:
    runs = []
    for samples in (100_000, 1_000_000):
        data = {"sources": [write_conversations(folder / "chat.jsonl", samples)], "executor": "direct"}
        job = write_job(folder, storage=f"storage{samples}", tokenizer={"name_or_path": OLMO2}, data=data)
        result, run = aios("prepare", job)
        print(f"{result['rows']:,} conversations in one process: {run.seconds:.1f} s, {run.megabytes:.0f} MB")
        runs.append(run)
    return [
        Target("ten times the input, time", runs[1].seconds / runs[0].seconds, most=11),
        Target("ten times the input, memory", runs[1].megabytes / runs[0].megabytes, most=1.25),
    ], result["key"]


def synthesize(location: Path, key: str) -> None:
    """Grow a dataset to 100,000 copies of its first shard. Only those that planning opens hold bytes."""
    storage = open_storage(location)
    dataset = Dataset.open(storage, key)
    manifest, model = dataset.manifest, dataset.shard(0, 0)
    (source,) = manifest.sources
    source.shards = [msgspec.structs.replace(source.shards[0], name=keys.digest(n)) for n in range(SHARDS)]
    for name in ("rows", "tokens"):
        manifest.statistics[name] = SHARDS * getattr(source.shards[0].whole, name)
    entries = manifest.shards()
    for shard_key in entries:
        (location / shard_key).touch()
    while True:
        try:
            count_steps(Dataset(storage, manifest), TrainSettings())
            break
        except DamagedShard as error:
            shard_key = re.search(keys.SHARD_KEY, str(error))[0]
            positions = list(zip(model.parts, model.positions, strict=True))
            shard = Shard.of(entries[shard_key].name, model.samples, positions, model.header.units)
            entries[shard_key].digest = shard.header.digest
            storage.put(shard_key, shard.encoded())
    for entry in storage.entries("shards"):
        if entry.key in entries:
            entries[entry.key].fingerprint = fingerprint_of(entry)
    storage.put(manifest_key(key), manifest.encoded())


def many_shards(folder: Path, key: str) -> list[Target]:
    location = folder / "storage1000000"
    synthesize(location, key)
    job = write_job(folder, storage=location, data={"key": key})
    runs = {
        "open": measure("-c", OPEN, key, location),
        "prepare, a hit": aios("prepare", job)[1],
        "plan": aios("plan", job)[1],
        "gc": aios("cache", "gc", "--storage", location)[1],
    }
    print(f"{SHARDS:,} shards, {aios_ray.open_dataset(key, location).tokens:,} tokens, in a directory:")
    runs["gc, removing all"] = aios("cache", "gc", "--max-size=0", "--storage", location)[1]
    for name, run in runs.items():
        print(f"  {name}: {run.seconds:.1f} s, {run.megabytes:.0f} MB")
    return [
        Target("100,000 shards, seconds of the slowest", max(run.seconds for run in runs.values()), most=30),
        Target("100,000 shards, MB of the largest", max(run.megabytes for run in runs.values()), most=1000),
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ.update(AIOS_SCRATCH=str(folder / "scratch"), RAY_ADDRESS="")
        targets, key = ten_times(folder)
        conclude([*targets, *many_shards(folder, key), *tiny_files(folder)])


if __name__ == "__main__":
    main()
