"""A cold `aios prepare` of 104,630 conversations, against `datasets.map` of `apply_chat_template`.

Usage: scripts/isolate python -m benchmarks.prepare [REPEATS]

Both sides are whole processes with all cores and empty caches, and they take turns. Ours also finds the
labels, audits the rows and checks its fast engines; the peer makes no labels. The tokens must be equal.
"""

import json
import os
import shutil
import statistics
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import aios_ray
from benchmarks.measure import Target, conclude, measure, write_conversations
from tests.support import OLMO2, write_job

PEER = """
import os, sys
import datasets, transformers
data, cache, name, template = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
if template:
    tokenizer.chat_template = open(template).read()
raw = datasets.load_dataset("json", data_files=data, split="train", cache_dir=cache)
raw.map(
    lambda batch: {"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)},
    batched=True,
    num_proc=len(os.sched_getaffinity(0)),
    remove_columns=raw.column_names,
    cache_file_name=cache + "/tokens.arrow",
)
"""


def check_tokens(key: str, folder: Path) -> None:
    import pyarrow as pa

    ours = iter(aios_ray.open_dataset(key, folder / "storage"))
    for path in sorted((folder / "peer").glob("tokens*.arrow")):
        for batch in pa.ipc.open_stream(path):
            for ids in batch["input_ids"].to_pylist():
                assert next(ours)["input_ids"] == ids
    assert next(ours, None) is None


def compare(title: str, template: str, thinking: bool, repeats: int, folder: Path) -> list[Target]:
    data = write_conversations(folder / "chat.jsonl", 10, thinking)
    tokenizer = {"name_or_path": OLMO2, "chat_template": template or None}
    job = write_job(folder, tokenizer=tokenizer, data={"sources": [data], "max_seq_length": 1 << 20})
    env = {"AIOS_SCRATCH": str(folder / "scratch"), "RAY_ADDRESS": ""}
    ours, theirs = [], []
    for _ in range(repeats):
        for name in ("storage", "scratch", "peer"):
            shutil.rmtree(folder / name, ignore_errors=True)
        ours.append(measure("-m", "aios_ray", "prepare", job, "--json", env=env))
        theirs.append(measure("-c", PEER, data, folder / "peer", OLMO2, template))
    result = json.loads(ours[-1].output)
    check_tokens(result["key"], folder)
    hit = measure("-m", "aios_ray", "prepare", job, env=env)
    stored = sum(path.stat().st_size for path in (folder / "storage").rglob("*") if path.is_file())

    print(f"{title}: {result['rows']:,} rows, {result['tokens']:,} tokens, all equal")
    for name, runs in [("aios", ours), ("datasets.map", theirs), ("aios, a hit", [hit])]:
        times = ", ".join(f"{run.seconds:.1f}" for run in runs)
        print(f"  {name}: {times} s; {max(run.megabytes for run in runs):.0f} MB")
    ratio = statistics.median(peer.seconds / own.seconds for own, peer in zip(ours, theirs, strict=True))
    return [
        Target(f"{title}, times as fast", ratio, least=3),
        Target(f"{title}, bytes a token in the whole storage", stored / result["tokens"], most=2),
    ]


def main() -> None:
    repeats = int(sys.argv[1]) if len(sys.argv) > 1 else 3
    qwen3 = str(Path(find_spec("trl").origin).parent / "chat_templates/qwen3.jinja")
    cases = [
        ("OLMo-2's template", "", False),
        ("Qwen3's template", qwen3, False),
        ("Qwen3's, with <think>", qwen3, True),
    ]
    print(f"{len(os.sched_getaffinity(0))} cores")
    with tempfile.TemporaryDirectory() as folder:
        conclude([target for case in cases for target in compare(*case, repeats, Path(folder))])


if __name__ == "__main__":
    main()
