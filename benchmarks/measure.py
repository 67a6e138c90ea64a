"""What the benchmarks share: their input, timing a whole process, and holding ratios to targets."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

CONVERSATIONS = Path(__file__).parents[2] / "shared/data/conversations.jsonl"


class Measured(NamedTuple):
    seconds: float
    megabytes: float
    """The peak resident memory of the largest single process."""
    output: str


class Target(NamedTuple):
    name: str
    value: float
    least: float = 0
    most: float = float("inf")


def measure(*arguments: object, env: Mapping[str, str] | None = None) -> Measured:
    """One Python process, from its start to its end."""
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=errors, env={**os.environ, **(env or {})})
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        output.seek(0), errors.seek(0)
        assert status == 0, errors.read()
        return Measured(
            seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6, output.read()
        )


def write_conversations(path: Path, times: int, thinking: bool = False) -> Path:
    """The real conversations `times` over, each message prefixed so that no two samples are alike."""
    records = [json.loads(line) for line in CONVERSATIONS.read_bytes().splitlines()]
    with path.open("w", encoding="utf-8") as file:
        for turn in range(times):
            for number, record in enumerate(records):
                messages = [{**m, "content": f"[{turn}.{number}] {m['content']}"} for m in record["messages"]]
                for message in messages:
                    if thinking and message["role"] == "assistant":
                        thought, _, answer = message["content"].rpartition("\n")
                        message["content"] = f"<think>\n{thought}\n</think>\n\n{answer}"
                file.write(json.dumps({"messages": messages}, ensure_ascii=False) + "\n")
    return path


def conclude(targets: Sequence[Target]) -> None:
    """Print the targets, and exit 1 if one is missed."""
    missed = [target for target in targets if not target.least <= target.value <= target.most]
    for target in targets:
        bound = f"at least {target.least:g}" if target.least else f"at most {target.most:g}"
        print(f"{target.name}: {target.value:.2f} ({bound}){' MISSED' if target in missed else ''}")
    sys.exit(bool(missed))
