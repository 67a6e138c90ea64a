"""A cold `aios prepare` of real text that never repeats against datatrove's `DocumentTokenizer`.

Usage: scripts/isolate python -m benchmarks.texts [--source FILE.jsonl]
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.cold import Preparing, tokenizer_json
from benchmarks.inputs import CORPUS, split_texts
from benchmarks.measure import (
    CORES,
    PEERS,
    ROOT,
    Measured,
    Target,
    conclude,
    measure,
    ratio,
    seconds_of,
    show,
)

REPEATS = 3
EOS = "<|endoftext|>"


def datatrove(texts: Path, output: Path) -> Measured:
    shutil.rmtree(output, ignore_errors=True)
    script = ROOT / "benchmarks/peers/datatrove_tokenize.py"
    return measure(script, texts, tokenizer_json(), EOS, output, CORES, python=PEERS)


def check_tokens(ours: Preparing, output: Path) -> None:
    theirs = np.concatenate([np.fromfile(path, "<u4") for path in sorted(output.glob("*.ds"))])
    first = 0
    for ids, _, _ in ours.segments():
        assert np.array_equal(theirs[first : first + len(ids)], ids), f"tokens differ after {first}"
        first += len(ids)
    assert first == len(theirs)
    print(f"{ours.result['rows']:,} texts, {first:,} tokens, equal to datatrove's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=CORPUS, help="JSON Lines with `text`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        texts, output = Path(name, "texts"), Path(name, "datatrove")
        split_texts(options.source, texts, CORES)
        ours = Preparing(Path(name), texts / "*.jsonl")
        # datatrove takes minutes, so it runs once, between our first run and the others.
        runs = {"aios": [ours.cold()], "datatrove": [datatrove(texts, output)]}
        runs["aios"] += [ours.cold() for _ in range(REPEATS - 1)]
        check_tokens(ours, output)
        size = Target("bytes a token in the whole storage", ours.stored_bytes() / ours.result["tokens"])
    show(runs)
    own, peer = map(seconds_of, runs.values())
    megabytes = options.source.stat().st_size / 1e6
    conclude([ratio(f"prepare {megabytes:,.0f} MB of text, against datatrove", peer, own, least=10), size])


if __name__ == "__main__":
    main()
