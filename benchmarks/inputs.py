"""Large inputs, made from real data so that no two samples are alike."""

import json
import random
import sys
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

DATA = Path(__file__).parents[2] / "shared/data"
CONVERSATIONS = DATA / "conversations.jsonl"


def read_records(path: Path = CONVERSATIONS) -> list[dict]:
    if not path.exists():
        sys.exit(
            f"There is no {path}. See docs/benchmarks.md; `conversations`, `texts` and `gpu` take --source."
        )
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_conversations(path: Path, samples: int, source: Path = CONVERSATIONS) -> Path:
    """The conversations of `source` over and over, each message behind a number of its own."""
    records = [record["messages"] for record in read_records(source)]
    numbered = (
        [{**message, "content": f"[{turn}.{number}] {message['content']}"} for message in messages]
        for turn in count()
        for number, messages in enumerate(records)
    )
    with path.open("w", encoding="utf-8") as file:
        for messages in islice(numbered, samples):
            file.write(json.dumps({"messages": messages}, ensure_ascii=False) + "\n")
    return path


def write_texts(folder: Path, size: int, files: int, source: Path | None = None) -> list[Path]:
    """`size` bytes of `{"text": ...}` lines, in several files so that a peer can use a process for each."""
    folder.mkdir()
    texts = _shuffled_texts(source)
    paths = [folder / f"{number:03}.jsonl" for number in range(files)]
    for path in paths:
        with path.open("wb") as file:
            while file.tell() < size / files:
                file.write(json.dumps({"text": next(texts)}, ensure_ascii=False).encode() + b"\n")
    return paths


def _shuffled_texts(source: Path | None) -> Iterator[str]:
    """Web pages and encyclopedia paragraphs, in another order in each pass."""
    texts = [record["text"] for record in read_records(source or DATA / "as-published/c4_demo.jsonl")]
    if source is None:
        texts += filter(str.strip, (DATA / "as-published/wiki_demo.txt").read_text("utf-8").splitlines())
    shuffler, numbers = random.Random(0), count()
    while True:
        shuffler.shuffle(texts)
        yield from (f"[{next(numbers)}] {text}" for text in texts)
