"""The content of `dataset_statistics.json`, and the check that stops a job with too many bad samples."""

from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import islice
from typing import Any

from aios_ray import console
from aios_ray.cache.build.audit import audit_warnings
from aios_ray.cache.build.request import DatasetRequest
from aios_ray.cache.build.sharding import SourceShards
from aios_ray.cache.format import keys
from aios_ray.cache.format.manifest import Manifest
from aios_ray.cache.mixing.mixer import Amount
from aios_ray.cache.mixing.selection import HELD_OUT
from aios_ray.cache.mixing.shard_stats import SHOWN_BAD_SAMPLES, ShardStats
from aios_ray.cache.read.provenance import describe
from aios_ray.errors import AiosError
from aios_ray.sources.names import storable

STATISTICS_FORMAT = 1

Statistics = dict[str, Any]

_COUNTS = ("rows", "tokens", "trained_tokens")


def reading_of(request: DatasetRequest, source: SourceShards) -> Statistics:
    """What came of a source's samples, before any amount is taken."""
    dropped = sum((Counter(survey.dropped) for survey in source.surveys), Counter())
    dropped += Counter({"copy or rest of a held-out sample": source.withheld})
    bad_samples = (
        {
            "place": describe(source.files, shard, bad.spot, request.parts),
            "reason": bad.reason,
            "detail": bad.detail,
        }
        for shard, survey in zip(source.shards, source.surveys, strict=True)
        for bad in survey.bad_samples
    )
    return {
        "name": storable(source.listed.settings.path),
        "content": source.listed.content,
        "amount": keys.amount_of(source.listed.settings),
        "files": len(source.files),
        "samples": source.samples,
        "usable_rows": sum(survey.rows for survey in source.surveys),
        "eval_rows": sum(shard.held_out.rows for shard in source.shards),
        "held_out_samples": dropped.pop(HELD_OUT, 0),
        "dropped": dict(dropped.most_common()),
        "bad": sum(survey.bad for survey in source.surveys),
        "bad_samples": list(islice(bad_samples, SHOWN_BAD_SAMPLES)),
    }


def check_source(source: Statistics, max_bad_fraction: float) -> None:
    name, samples, bad = source["name"], source["samples"], source["bad"]
    if bad > max_bad_fraction * samples:
        way_out = "Correct or remove them" + (", or raise data.max_bad_fraction" if bad < samples else "")
        raise AiosError(
            f"{name} has {console.count(bad, 'bad sample')} among {samples:,}, more than "
            f"data.max_bad_fraction ({max_bad_fraction:g}) allows.{_bad_lines(source)}\n{way_out}."
        )
    if not source["usable_rows"]:
        reasons = source["dropped"] | {HELD_OUT: source["held_out_samples"]}
        why = ", ".join(f"{reason}: {count:,}" for reason, count in reasons.items() if count)
        raise AiosError(
            f"{name} gives no row to train on ({why or 'it holds no sample'}). "
            "Check its data, its eval_rows and data.max_seq_length."
        )


def as_named_by(request: DatasetRequest, manifest: Manifest) -> Statistics:
    """The stored statistics name the paths of whoever built the dataset. This gives them the request's."""
    names = {}
    for source, entry, stored in zip(
        request.sources, manifest.sources, manifest.statistics["sources"], strict=True
    ):
        names[stored["name"]] = storable(source.settings.path)
        files = (part.name for piece in source.pieces for part in piece.parts if not part.continues)
        names |= {file.name: storable(name) for file, name in zip(entry.files, files, strict=False)}

    def renamed(place: str) -> str:
        old = max((name for name in names if place.startswith(name)), key=len, default="")
        return names.get(old, "") + place.removeprefix(old)

    statistics = deepcopy(manifest.statistics)
    for source, stored in zip(request.sources, statistics["sources"], strict=True):
        stored["name"] = storable(source.settings.path)
        for bad in stored["bad_samples"]:
            bad["place"] = renamed(bad["place"])
    for finding in statistics["audit"].values():
        finding["example"] = renamed(finding["example"])
    return statistics | {"warnings": audit_warnings(statistics["audit"])}


def warnings_of(statistics: Statistics) -> Iterator[str]:
    for source in statistics["sources"]:
        if bad := source["bad"]:
            yield f"{source['name']}: left out {console.count(bad, 'bad sample')}.{_bad_lines(source)}"
    yield from statistics["warnings"]


def _bad_lines(source: Statistics) -> str:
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
    readings: Sequence[Statistics],
    amounts: Sequence[Amount],
    template_sha256: str | None,
) -> Statistics:
    entries = [
        reading | _given([(amount.passes, source.surveys), (1, amount.drawn)])
        for source, reading, amount in zip(sources, readings, amounts, strict=True)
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


def _given(weighted: Sequence[tuple[int, Sequence[ShardStats]]]) -> Statistics:
    """What a source gives to the dataset, with each survey counted as often as its rows are."""
    totals: Counter[str] = Counter()
    histogram: Counter[int] = Counter()
    for times, surveys in weighted:
        for survey in surveys:
            totals.update({name: times * getattr(survey, name) for name in (*_COUNTS, "truncated")})
            histogram.update({power: times * rows for power, rows in enumerate(survey.histogram)})
    return {
        **totals,
        "length_histogram": {str(2**power): rows for power, rows in sorted(histogram.items()) if rows},
    }
