"""Warnings about rows that are valid, but probably not what the user wants to train on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from aios_ray import console
from aios_ray.cache.build.sharding import SourceShards
from aios_ray.cache.mixing.mixer import Amount, Mixer
from aios_ray.cache.mixing.shard_stats import CUT_ANSWER, ShardStats
from aios_ray.cache.read.provenance import describe

_DUPLICATE = "duplicate"

_WARNINGS = {
    CUT_ANSWER: "Truncation cuts an answer in {rows}, so the model does not see it end. "
    "Raise data.max_seq_length, or set data.overlong to drop.",
    "no_end_marker": "The template writes no end marker after a trained turn in {rows}, so the model does "
    "not learn to stop there. Choose a template that closes its turns.",
    "special_token": "A special token stands inside the text of {rows}, and is read as that token. "
    "Remove it from the data unless it is meant.",
    "reasoning_stripped": "The template strips the reasoning of a trained turn in {rows}. Split such "
    "conversations into one sample for each answer, or choose a template that keeps reasoning.",
    "left_out": "The template leaves out a message or a tool call of {rows}. "
    "Choose a template that knows all their roles and tools.",
    "prompt_not_prefix": "A token lies across the end of the generation prompt in {rows}, so the prompt "
    "cannot lead to the turn that is trained. If the prompt ends in a tag such as <think>, list it in "
    "tokenizer.reserved_slot_tokens; otherwise trim the white space that starts the answer.",
    _DUPLICATE: "Another row has exactly the same content as {rows}. Remove duplicates unless meant.",
}


def audit(mixer: Mixer, sources: Sequence[SourceShards], amounts: Sequence[Amount]) -> dict[str, Any]:
    """The `audit` and `warnings` of the statistics. A row that an amount repeats counts once."""
    surveys = [
        (source, position, survey)
        for source, amount in zip(sources, amounts, strict=True)
        for position, survey in enumerate(source.surveys if amount.passes else amount.drawn)
    ]
    parts = mixer.request.parts
    found: dict[str, dict[str, Any]] = {}
    for source, position, survey in surveys:
        for kind, (rows, spot) in survey.findings.items():
            if kind not in found:
                found[kind] = {
                    "rows": 0,
                    "example": describe(source.files, source.shards[position], spot, parts),
                }
            found[kind]["rows"] += rows
    if duplicates := _duplicates(mixer, surveys):
        found[_DUPLICATE] = duplicates
    return {"audit": found, "warnings": audit_warnings(found)}


def audit_warnings(found: dict[str, dict[str, Any]]) -> list[str]:
    return [
        text.format(
            rows=("about " if finding.get("estimated") else "") + console.count(finding["rows"], "row")
        )
        + f" Example: {finding['example']}."
        for kind, text in _WARNINGS.items()
        if (finding := found.get(kind))
    ]


def _duplicates(
    mixer: Mixer, surveys: Sequence[tuple[SourceShards, int, ShardStats]]
) -> dict[str, Any] | None:
    hashes = np.sort(np.frombuffer(b"".join(survey.hashes for _, _, survey in surveys), np.uint64))
    repeated = hashes[1:][hashes[1:] == hashes[:-1]]
    if not len(repeated):
        return None
    source, position, _ = next(
        s for s in reversed(surveys) if repeated[0] in np.frombuffer(s[2].hashes, np.uint64)
    )
    spot, share = mixer.find(source, position, int(repeated[0])), mixer.request.choice.counted_share
    example = describe(source.files, source.shards[position], spot, mixer.request.parts)
    return {"rows": len(repeated) * share, "example": example, "estimated": share > 1}
