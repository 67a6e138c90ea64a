"""The inputs of the benchmarks: real conversations, repeated, and the corpus that `corpus.py` builds."""

import json
import sys
from itertools import count, islice
from pathlib import Path

DATA = Path(__file__).parents[2] / "shared/data"
CONVERSATIONS = DATA / "conversations.jsonl"
CORPUS = Path(__file__).parents[1] / ".corpus/texts.jsonl"


def read_records(path: Path = CONVERSATIONS) -> list[dict]:
    if not path.exists():
        sys.exit(f"There is no {path}. See docs/testing.md; `conversations` and `gpu` take --source.")
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_conversations(path: Path, samples: int, source: Path = CONVERSATIONS) -> Path:
    """Write the conversations of `source` over and over, each message behind a prefix such as `[3.17] `."""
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


def split_texts(source: Path, folder: Path, files: int) -> None:
    """Deal the lines of `source` out to several files, so that a peer can use a process for each."""
    if not source.exists():
        sys.exit(f"There is no {source}. Run `make corpus`, or name a file of yours with --source.")
    folder.mkdir()
    for number in range(files):
        with source.open("rb") as lines, (folder / f"{number:03}.jsonl").open("wb") as file:
            file.writelines(islice(lines, number, None, files))
