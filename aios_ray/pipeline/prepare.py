"""The first half of the main job: from raw sources to a dataset in the cache."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from aios_ray import console
from aios_ray.cache.build import leases
from aios_ray.cache.build.builder import build
from aios_ray.cache.build.explain import explain_miss
from aios_ray.cache.build.request import DatasetRequest, request_of
from aios_ray.cache.build.sharding import ShardCounts
from aios_ray.cache.build.statistics import Statistics, as_named_by, check_source, warnings_of
from aios_ray.cache.format.manifest import (
    DamagedManifest,
    Manifest,
    load_manifest,
    manifest_key,
    require_manifest,
)
from aios_ray.cache.format.shard import DamagedShard
from aios_ray.cache.maintenance.health import find_damage, mark_used
from aios_ray.cache.maintenance.repair import beyond_repair
from aios_ray.cache.maintenance.repair import repair as repair_files
from aios_ray.cache.read.dataset import Dataset
from aios_ray.errors import AiosError
from aios_ray.executors.executor import Executor
from aios_ray.job import Job
from aios_ray.storage import Storage, open_storage


@dataclass(frozen=True)
class Prepared:
    dataset: Dataset
    status: Literal["hit", "built"]
    shards_built: int
    shards_reused: int
    statistics: Statistics
    request: DatasetRequest | None
    """None where the job names a key in place of sources."""

    def result(self) -> dict[str, Any]:
        statistics = self.statistics
        return {
            "key": self.dataset.key,
            "status": self.status,
            **{
                name: statistics[name]
                for name in ("rows", "tokens", "trained_tokens", "eval_rows", "dropped")
            },
            "shards_built": self.shards_built,
            "shards_reused": self.shards_reused,
            "uri": self.dataset.storage.url(self.dataset.manifest.folder),
            "warnings": list(warnings_of(statistics)),
        }

    def summary(self) -> str:
        result = self.result()
        how = f"built ({console.count(self.shards_built, 'shard')} tokenized, {self.shards_reused:,} reused)"
        lines = [
            f"Dataset {result['key']}: {'found in the cache' if self.status == 'hit' else how}",
            f"{console.count(result['rows'], 'row')}, {result['tokens']:,} tokens, "
            f"{result['trained_tokens']:,} trained"
            + (f"; {result['eval_rows']:,} held out" if result["eval_rows"] else ""),
            *(f"Dropped, {reason}: {count:,}" for reason, count in result["dropped"].items()),
            result["uri"],
        ]
        return "\n  ".join(lines)


def prepare(job: Job, executor: Executor, repair: bool = False) -> Prepared:
    """Find the job's dataset, or build it. With `repair`, read every stored byte of it to find damage."""
    return fulfil(job, requested(job, executor), executor, repair)


def requested(job: Job, executor: Executor) -> DatasetRequest | None:
    """None where the job names a key in place of sources."""
    return None if job.data.key else request_of(job, executor.run_tasks)


def fulfil(job: Job, request: DatasetRequest | None, executor: Executor, repair: bool = False) -> Prepared:
    """`prepare`, for a caller that has looked at the request first."""
    storage = open_storage(job.storage)
    manifest = request.stored_manifest() if request else require_manifest(storage, job.data.key or "")
    tally = None
    if manifest:
        manifest, tally = made_whole(storage, manifest, request, executor, thorough=repair)
    if manifest is None:
        assert request
        manifest, tally = _build_once(request, job.data.max_bad_fraction, executor)

    statistics = checked_statistics(job, request, manifest)
    for warning in warnings_of(statistics):
        console.warn(warning)
    dataset = Dataset(storage, manifest)
    if tally is None:
        return Prepared(dataset, "hit", 0, len(manifest.shards()), statistics, request)
    if tally.engines["disagreed"]:
        console.warn("A fast engine differed from the reference, which therefore made those shards.")
    return Prepared(dataset, "built", tally.built, tally.reused, statistics, request)


def mend(job: Job, key: str, executor: Executor, damage: DamagedShard) -> None:
    """Repair the dataset `key`, although the job's sources may have changed since it was made."""
    console.warn(f"{damage} Rebuilding it now.")
    request = None
    with suppress(AiosError):
        request = requested(job, executor)
    if request and request.key == key:
        fulfil(job, request, executor, repair=True)
    else:
        storage = open_storage(job.storage)
        made_whole(storage, require_manifest(storage, key), None, executor, thorough=True)


def made_whole(
    storage: Storage,
    manifest: Manifest,
    request: DatasetRequest | None,
    executor: Executor,
    thorough: bool = False,
) -> tuple[Manifest | None, ShardCounts | None]:
    """Claim a stored dataset, and repair it if need be. No manifest comes back if it must be built anew."""
    if mark_used(storage, manifest):
        leases.wait_for_gc(storage)
    damage = find_damage(storage, manifest, thorough)
    if not damage:
        return manifest, None
    damage, tally = repair_files(storage, manifest, damage, executor.run_tasks, request)
    if not damage:
        return manifest, tally
    if request is None or not all(key.startswith(manifest.folder) for key in damage):
        raise beyond_repair(storage, manifest, damage)
    # What lies beside the manifest is worked out from the shards, along with a new manifest.
    storage.delete([manifest_key(manifest.key)])
    return None, None


def checked_statistics(job: Job, request: DatasetRequest | None, manifest: Manifest) -> Statistics:
    """`max_bad_fraction` is not part of the key, so a stored dataset may be too bad for this job."""
    if request is None:
        return manifest.statistics
    statistics = as_named_by(request, manifest)
    for source in statistics["sources"]:
        check_source(source, job.data.max_bad_fraction)
    return statistics


def _build_once(
    request: DatasetRequest, max_bad_fraction: float, executor: Executor
) -> tuple[Manifest, ShardCounts | None]:
    """The tally is None if another process built the dataset while this one waited."""
    storage = request.storage
    console.note(f"Dataset {request.key} is not in the cache. {explain_miss(request)}")
    request.warn_of_absent_columns()
    names = [name for source in request.sources for name in source.names]
    status = {"doing": "loading the tokenizer"}
    with leases.building(storage, request.key, request.tokenizer.digest, names, status) as sentinel:
        try:
            if manifest := load_manifest(storage, request.key):
                return manifest, None
        except DamagedManifest:
            console.warn(f"{storage.url(manifest_key(request.key))} is damaged. Making it again.")
            storage.delete([manifest_key(request.key)])
        return build(request, sentinel, max_bad_fraction, executor.run_tasks, status)
