"""A cold `aios prepare` of 1 GB of plain text against datatrove's `DocumentTokenizer`.

Usage: scripts/isolate python -m benchmarks.texts [--megabytes N] [--source FILE.jsonl]
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.cold import Preparing, tokenizer_json
from benchmarks.inputs import write_texts
from benchmarks.measure import (
    CORES,
    PEERS,
    ROOT,
    Measured,
    alternate,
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
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--source", type=Path, help="JSON Lines with `text`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        texts, output = Path(name, "texts"), Path(name, "datatrove")
        write_texts(texts, options.megabytes * 10**6, CORES, options.source)
        ours = Preparing(Path(name), texts / "*.jsonl")
        runs = alternate({"aios": ours.cold, "datatrove": lambda: datatrove(texts, output)}, REPEATS)
        check_tokens(ours, output)
    show(runs)
    own, peer = map(seconds_of, runs.values())
    conclude([ratio(f"prepare {options.megabytes:,} MB of text, against datatrove", peer, own, least=4)])


if __name__ == "__main__":
    main()
