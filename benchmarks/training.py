"""Tokens a second on CPUs, beside TRL's SFTTrainer. `benchmarks.gpu` has the same for a GPU.

Usage: python -m benchmarks.training [small|135m] [REPEATS]

`135m` has SmolLM2's shape. Every side trains one random-weight model on the same rows as a process of its
own. After a warm-up, one whole epoch is timed. All tokens but padding count, whether trained or not.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from aios_ray import open_dataset
from aios_ray.executors.executor import Executor
from aios_ray.job import load_job
from aios_ray.pipeline.prepare import prepare
from benchmarks.measure import PEERS, Target, alternate, conclude, measure, ratio
from benchmarks.subjects import SIZES, write_subject
from tests.support import write_job

SCRIPTS = Path(__file__).with_name("peers")
DEFAULTS = "TRL with its defaults"
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
"""For every side. glibc would return each large tensor to the system, which costs the peers most."""


class Epoch(NamedTuple):
    seconds: float
    steps: int
    megabytes: float
    waited: float = 0


class Contest:
    """One model and its rows, and the ways to train them."""

    def __init__(self, folder: Path, size: str) -> None:
        self.folder, self.size = folder, SIZES[size]
        self.model, self.conversations = write_subject(folder, self.size)
        self.job = write_job(
            folder,
            model={"name_or_path": self.model},
            data={"sources": [self.conversations], "max_seq_length": self.size.sequence_length},
            train={
                "device": "cpu",
                "epochs": 2,
                "global_batch_sequences": self.size.sequences_a_step,
                "micro_batch_sequences": self.size.sequences_a_pass,
            },
        )
        job = load_job(self.job)
        self.dataset = open_dataset(prepare(job, Executor("direct")).dataset.key, job.storage)
        self.rows = list(self.dataset)

    def aios(self) -> Epoch:
        done = measure("-m", "aios_ray", "train", self.job, "--json")
        lines = Path(json.loads(done.output)["metrics"]).read_bytes().splitlines()
        measure("-m", "aios_ray", "runs", "rm", "job", "--storage", self.folder / "storage")
        steps = [step for step in map(json.loads, lines) if step["epoch"] == 2]

        def total(name: str) -> float:
            return sum(step[name] for step in steps)

        found = total("rows"), total("tokens"), total("trained_tokens")
        assert found == (len(self.rows), self.dataset.tokens, self.dataset.trained_tokens)
        return Epoch(total("seconds"), len(steps), done.megabytes, total("data_wait_seconds"))

    def trl(self, **settings: object) -> Epoch:
        done = measure(
            SCRIPTS / "trl_train.py", self.model, self.conversations, json.dumps(settings), python=PEERS
        )
        epoch = json.loads(done.output.splitlines()[-1])
        assert sorted(epoch["rows"]) == sorted(row["input_ids"] for row in self.rows), "other rows"
        if "assistant_only_loss" in settings:
            assert epoch["labels"] == self.dataset.trained_tokens, "other labels"
        return Epoch(epoch["seconds"], epoch["steps"], done.megabytes)


Sides = dict[str, Callable[[], Epoch]]


def beside_trl(contest: Contest) -> Sides:
    best = {"assistant_only_loss": True, "activation_checkpointing": False}
    return {
        "aios": contest.aios,
        DEFAULTS: contest.trl,
        "TRL, packed": partial(
            contest.trl,
            **best,
            packing=True,
            padding_free=True,
            per_device_train_batch_size=contest.size.sequences_a_pass,
            gradient_accumulation_steps=contest.size.sequences_a_step // contest.size.sequences_a_pass,
        ),
        # Without flash attention, packing costs TRL a dense mask. This way has no mask and no padding.
        "TRL, row by row": partial(
            contest.trl, **best, per_device_train_batch_size=1, gradient_accumulation_steps=8
        ),
    }


def take_turns(sides: Sides, repeats: int) -> dict[str, list[Epoch]]:
    """Of the peer's two tuned ways, only the faster goes on after the first round."""
    first = alternate(sides, 1)
    tuned = [name for name in sides if name not in ("aios", DEFAULTS)]
    slower = max(tuned, key=lambda name: first[name][0].seconds)
    later = alternate({name: side for name, side in sides.items() if name != slower}, repeats - 1)
    return {name: first[name] + later.get(name, []) for name in sides}


def main(size: str = "small", repeats: str = "3") -> None:
    os.environ.update(KEEP_MEMORY)
    with tempfile.TemporaryDirectory() as folder:
        contest = Contest(Path(folder), size)
        epochs = take_turns(beside_trl(contest), int(repeats))
    rows, tokens, trained = len(contest.rows), contest.dataset.tokens, contest.dataset.trained_tokens
    print(f"An epoch has {rows:,} rows and {tokens:,} tokens, of which {trained:,} are the assistant's.")
    seconds = {name: [epoch.seconds for epoch in own] for name, own in epochs.items()}
    for name, own in epochs.items():
        rates = ", ".join(f"{tokens / each:,.0f}" for each in seconds[name])
        peak = max(epoch.megabytes for epoch in own)
        print(f"  {name}: {rates} tokens a second; {own[0].steps} steps; peak {peak:,.0f} MB")
    their_best = min(seconds.keys() - {"aios"}, key=lambda name: median(seconds[name]))

    def against(peer: str, least: float) -> Target:
        return ratio(f"train, against {peer}", seconds[peer], seconds["aios"], least)

    waiting = median(100 * epoch.waited / epoch.seconds for epoch in epochs["aios"])
    conclude(
        [
            against(DEFAULTS, 1.5),
            against(their_best, 1),
            Target("percent of a step spent waiting for data", waiting, most=1),
        ]
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
