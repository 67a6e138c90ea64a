"""A cold `aios prepare` of conversations against TRL's `SFTTrainer`; a hit; and the stored size.

Usage: scripts/isolate python -m benchmarks.conversations [--only small|large] [--source FILE.jsonl]
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.cold import TOKENIZER, Preparing
from benchmarks.inputs import CONVERSATIONS, write_conversations
from benchmarks.measure import (
    CORES,
    PEERS,
    ROOT,
    Measured,
    Target,
    alternate,
    conclude,
    measure,
    ratio,
    seconds_of,
    show,
)

REPEATS = 3
SMALL, LARGE = 100_000, 1_000_000

# TRL finds labels only by `generation` tags. So it gets this, which writes the text of OLMo-2's template.
TAGGED_TEMPLATE = (
    r"{{ bos_token }}{% for turn in messages %}{{ '<|' ~ turn.role ~ '|>\n' }}"
    r"{% if turn.role == 'assistant' %}{% generation %}{{ turn.content ~ eos_token }}{% endgeneration %}"
    r"{{ '' if loop.last else '\n' }}{% else %}{{ turn.content ~ '\n' }}{% endif %}{% endfor %}"
)
LOAD_TOKENIZER = "import sys, transformers; transformers.AutoTokenizer.from_pretrained(sys.argv[1])"


def trl(data: Path) -> Measured:
    template, cache = data.with_name("tagged.jinja"), data.with_name("trl")
    template.write_text(TAGGED_TEMPLATE)
    shutil.rmtree(cache, ignore_errors=True)
    script = ROOT / "benchmarks/peers/trl_prepare.py"
    return measure(script, data, TOKENIZER, template, cache, CORES, python=PEERS)


def check_rows(ours: Preparing, peer: Measured) -> None:
    files = json.loads(peer.output.splitlines()[-1])
    table = pa.concat_tables(pa.ipc.open_stream(pa.memory_map(file)).read_all() for file in files)
    first = 0
    for ids, labels, lengths in ours.segments():
        rows, first = table.slice(first, len(lengths)), first + len(lengths)
        for name, own in (("input_ids", ids), ("labels", labels)):
            theirs = rows[name].combine_chunks()
            assert np.array_equal(theirs.value_lengths(), lengths), f"lengths differ before row {first}"
            assert np.array_equal(theirs.flatten(), own), f"{name} differ before row {first}"
    assert first == len(table)
    print(f"{first:,} conversations, {ours.result['tokens']:,} tokens; ids and labels equal TRL's")


def small(folder: Path, source: Path) -> list[Target]:
    data = write_conversations(folder / "chat.jsonl", SMALL, source)
    ours = Preparing(folder, data)
    sides = {
        "aios": ours.cold,
        "TRL": lambda: trl(data),
        "aios, a hit": ours.hit,
        "loading the tokenizer": lambda: measure("-c", LOAD_TOKENIZER, TOKENIZER, python=PEERS),
    }
    runs = alternate(sides, REPEATS)
    check_rows(ours, runs["TRL"][-1])
    show(runs)
    cold, peer, hit, loading = map(seconds_of, runs.values())
    return [
        ratio(f"prepare {SMALL:,} conversations, against TRL", peer, cold, least=12),
        ratio("a hit, against loading the tokenizer", loading, hit, least=3),
        Target("bytes a token in the whole storage", ours.stored_bytes() / ours.result["tokens"], most=1.6),
    ]


def large(folder: Path, source: Path) -> list[Target]:
    data = write_conversations(folder / "chat.jsonl", LARGE, source)
    ours = Preparing(folder, data)
    # TRL runs once, between our first run on Ray Data and the others.
    runs = {"aios on the process pool": [ours.cold()], "aios on Ray Data": [ours.cold("ray")]}
    runs["TRL"] = [trl(data)]
    runs["aios on Ray Data"] += [ours.cold("ray") for _ in range(REPEATS - 1)]
    check_rows(ours, runs["TRL"][0])
    show(runs)
    on_pool, on_ray, peer = map(seconds_of, runs.values())
    return [
        ratio(f"prepare {LARGE:,} on Ray Data, against TRL", peer, on_ray, least=15),
        ratio("the same on the process pool", peer, on_pool),
        Target("bytes a token in the whole storage", ours.stored_bytes() / ours.result["tokens"], most=1.6),
    ]


def main() -> None:
    cases = {"small": small, "large": large}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=cases)
    parser.add_argument("--source", type=Path, default=CONVERSATIONS, help="JSON Lines with `messages`")
    options = parser.parse_args()
    targets = []
    for name in [options.only] if options.only else cases:
        with tempfile.TemporaryDirectory() as folder:
            targets += cases[name](Path(folder), options.source)
    conclude(targets)


if __name__ == "__main__":
    main()
