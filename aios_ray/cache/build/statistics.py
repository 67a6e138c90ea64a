"""The content of `dataset_statistics.json`, and the check that stops a job with too many bad samples."""

from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import islice
from typing import Any

from aios_ray import console
from aios_ray.cache.build.audit import audit_warnings
from aios_ray.cache.build.request import DatasetRequest, RequestedSource
from aios_ray.cache.format import keys
from aios_ray.cache.format.manifest import Manifest
from aios_ray.cache.mixing.mixer import Amount
from aios_ray.cache.mixing.selection import HELD_OUT
from aios_ray.cache.mixing.shard_stats import SHOWN_BAD_SAMPLES, ShardStats
from aios_ray.cache.mixing.source_shards import SourceShards
from aios_ray.cache.read.provenance import describe_location
from aios_ray.errors import AiosError
from aios_ray.sources.names import storable

STATISTICS_FORMAT = 1

Statistics = dict[str, Any]

_COUNTS = ("rows", "tokens", "trained_tokens")


def source_statistics(
    request: DatasetRequest, requested: RequestedSource, source: SourceShards
) -> Statistics:
    """Return what became of a source's samples, before any amount is taken."""
    dropped = sum((Counter(stats.dropped) for stats in source.stats), Counter())
    dropped += Counter({"copy or rest of a held-out sample": source.withheld})
    bad_samples = (
        {
            "place": describe_location(source.files, shard, bad.location, request.parts),
            "reason": bad.reason,
            "detail": bad.detail,
        }
        for shard, stats in zip(source.shards, source.stats, strict=True)
        for bad in stats.bad_samples
    )
    return {
        "name": storable(source.settings.path),
        "content": requested.content_digest,
        "amount": keys.amount_of(source.settings),
        "files": len(source.files),
        "samples": source.samples,
        "usable_rows": sum(stats.rows for stats in source.stats),
        "eval_rows": sum(shard.held_out.rows for shard in source.shards),
        "held_out_samples": dropped.pop(HELD_OUT, 0),
        "dropped": dict(dropped.most_common()),
        "bad": sum(stats.bad for stats in source.stats),
        "bad_samples": list(islice(bad_samples, SHOWN_BAD_SAMPLES)),
    }


def check_source(source: Statistics, max_bad_fraction: float) -> None:
    """Fail if a source's statistics show too many bad samples, or no row to train on."""
    name, samples, bad = source["name"], source["samples"], source["bad"]
    if bad > max_bad_fraction * samples:
        way_out = "Correct or remove them" + (", or raise data.max_bad_fraction" if bad < samples else "")
        raise AiosError(
            f"{name} has {console.count(bad, 'bad sample')} among {samples:,}, more than "
            f"data.max_bad_fraction ({max_bad_fraction:g}) allows.{_list_bad_samples(source)}\n{way_out}."
        )
    if not source["usable_rows"]:
        reasons = source["dropped"] | {HELD_OUT: source["held_out_samples"]}
        why = ", ".join(f"{reason}: {count:,}" for reason, count in reasons.items() if count)
        raise AiosError(
            f"{name} gives no row to train on ({why or 'it holds no sample'}). "
            "Check its data, its eval_rows and data.max_seq_length."
        )


def with_request_paths(request: DatasetRequest, manifest: Manifest) -> Statistics:
    """Return the stored statistics with the request's paths, instead of those of the job that built them."""
    names = {}
    for source, entry, stored in zip(
        request.sources, manifest.sources, manifest.statistics["sources"], strict=True
    ):
        names[stored["name"]] = storable(source.settings.path)
        files = (part.name for piece in source.pieces for part in piece.parts if not part.continues)
        names |= {file.name: storable(name) for file, name in zip(entry.files, files, strict=False)}

    def rename(location: str) -> str:
        old = max((name for name in names if location.startswith(name)), key=len, default="")
        return names.get(old, "") + location.removeprefix(old)

    statistics = deepcopy(manifest.statistics)
    for source, stored in zip(request.sources, statistics["sources"], strict=True):
        stored["name"] = storable(source.settings.path)
        for bad in stored["bad_samples"]:
            bad["place"] = rename(bad["place"])
    for finding in statistics["audit"].values():
        finding["example"] = rename(finding["example"])
    return statistics | {"warnings": audit_warnings(statistics["audit"])}


def warnings_of(statistics: Statistics) -> Iterator[str]:
    """Yield a warning for each source with bad samples, and then the audit's warnings."""
    for source in statistics["sources"]:
        if bad := source["bad"]:
            yield f"{source['name']}: left out {console.count(bad, 'bad sample')}.{_list_bad_samples(source)}"
    yield from statistics["warnings"]


def _list_bad_samples(source: Statistics) -> str:
    lines = [
        f"{bad['place']}: {bad['reason']}" + (f" ({bad['detail']})" if bad["detail"] else "")
        for bad in source["bad_samples"]
    ]
    if source["bad"] > len(lines):
        lines.append(f"and {source['bad'] - len(lines):,} more")
    return "".join(f"\n  {line}" for line in lines)


def statistics_of(
    request: DatasetRequest,
    sources: Sequence[SourceShards],
    per_source: Sequence[Statistics],
    amounts: Sequence[Amount],
    template_sha256: str | None,
) -> Statistics:
    """Return the dataset's statistics, without the audit. `per_source` comes from `source_statistics`."""
    entries = [
        entry | _contribution([(amount.passes, source.stats), (1, amount.partial_stats)])
        for source, entry, amount in zip(sources, per_source, amounts, strict=True)
    ]
    totals = {name: sum(entry[name] for entry in entries) for name in (*_COUNTS, "eval_rows", "truncated")}
    for entry in entries:
        entry["share"] = {name: entry[name] / totals[name] for name in _COUNTS}
    return {
        "format": STATISTICS_FORMAT,
        "key": request.key,
        **totals,
        "dropped": dict(sum((Counter(entry["dropped"]) for entry in entries), Counter()).most_common()),
        "tokenizer": request.tokenizer.name,
        "chat_template": {"source": request.tokenizer.template_source, "sha256": template_sha256},
        "settings": request.settings,
        "sources": entries,
    }


def _contribution(weighted: Sequence[tuple[int, Sequence[ShardStats]]]) -> Statistics:
    """Total what a source gives to the dataset. `weighted` pairs a number of passes with their statistics."""
    totals: Counter[str] = Counter()
    histogram: Counter[int] = Counter()
    for times, shard_stats in weighted:
        for stats in shard_stats:
            totals.update({name: times * getattr(stats, name) for name in (*_COUNTS, "truncated")})
            histogram.update({power: times * rows for power, rows in enumerate(stats.histogram)})
    return {
        **totals,
        "length_histogram": {str(2**power): rows for power, rows in sorted(histogram.items()) if rows},
    }
