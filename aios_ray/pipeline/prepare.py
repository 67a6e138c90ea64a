"""The first half of the main job: from raw sources to a dataset in the cache."""

from dataclasses import dataclass
from typing import Any, Literal

from aios_ray import console
from aios_ray.cache import claims
from aios_ray.cache.build import build
from aios_ray.cache.dataset import Dataset
from aios_ray.cache.explain import explain_miss
from aios_ray.cache.health import find_damage, mark_used
from aios_ray.cache.manifest import DamagedManifest, Manifest, load_manifest, manifest_key, require_manifest
from aios_ray.cache.repair import beyond_repair
from aios_ray.cache.repair import repair as repair_files
from aios_ray.cache.request import Request, request_of
from aios_ray.cache.sharding import Tally
from aios_ray.cache.statistics import check_source, warnings_of
from aios_ray.cluster.session import Session
from aios_ray.job import Job
from aios_ray.storage import open_storage


@dataclass(frozen=True)
class Prepared:
    dataset: Dataset
    status: Literal["hit", "built"]
    shards_built: int
    shards_reused: int
    request: Request | None
    """None where the job names a key in place of sources."""

    def result(self) -> dict[str, Any]:
        statistics = self.dataset.statistics()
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


def prepare(job: Job, session: Session, repair: bool = False) -> Prepared:
    """Find the job's dataset, or build it. With `repair`, read every stored byte of it to find damage."""
    storage = open_storage(job.storage)
    request = None if job.data.key else request_of(job, session.run_tasks)
    manifest = request.stored_manifest() if request else require_manifest(storage, job.data.key or "")
    tally = None
    if manifest and (damage := find_damage(storage, manifest, thorough=repair)):
        damage, tally = repair_files(storage, manifest, damage, session.run_tasks, request)
        if damage and (request is None or not all(key.startswith(manifest.folder) for key in damage)):
            raise beyond_repair(storage, manifest, damage)
        if damage:  # What lies beside the manifest is worked out from the shards, along with a new manifest.
            storage.delete([manifest_key(manifest.key)])
            manifest = None
    if manifest is None:
        assert request
        manifest, tally = _build_once(request, job.data.max_bad_fraction, session)

    if request:
        for source in manifest.statistics["sources"]:
            check_source(source, job.data.max_bad_fraction)
    for warning in warnings_of(manifest.statistics):
        console.warn(warning)
    mark_used(storage, manifest)
    dataset = Dataset(storage, manifest)
    if tally is None:
        return Prepared(dataset, "hit", 0, len(manifest.shards()), request)
    if tally.engines["disagreed"]:
        console.warn("A fast engine differed from the reference, which therefore made those shards.")
    return Prepared(dataset, "built", tally.built, tally.reused, request)


def _build_once(request: Request, max_bad_fraction: float, session: Session) -> tuple[Manifest, Tally | None]:
    """The tally is None if another process built the dataset while this one waited."""
    storage = request.storage
    console.note(f"Dataset {request.key} is not in the cache. {explain_miss(request)}")
    names = [name for source in request.sources for name in source.names]
    status = {"doing": "loading the tokenizer"}
    with claims.building(storage, request.key, request.tokenizer.digest, names, status) as witness:
        try:
            if manifest := load_manifest(storage, request.key):
                return manifest, None
        except DamagedManifest:
            console.warn(f"{storage.url(manifest_key(request.key))} is damaged. Making it again.")
            storage.delete([manifest_key(request.key)])
        return build(request, witness, max_bad_fraction, session.run_tasks, status)
