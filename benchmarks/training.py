"""Trained tokens a second: beside TRL's SFTTrainer, or on a GPU beside transformers' Trainer.

Usage: python -m benchmarks.training [small|135m|1b|tiny] [REPEATS]

`small`, and `135m` in SmolLM2's shape, are for CPUs. `1b` is for one H100, and needs no network, Ray or TRL;
`tiny` tries that on a CPU.

Every side trains one random-weight model on the same rows as a process of its own. After a warm-up, one
whole epoch is timed, and only the assistant's tokens count.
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
from aios_ray.cluster.session import Session
from aios_ray.job import load_job
from aios_ray.pipeline.prepare import prepare
from benchmarks.measure import PEERS, Measured, Target, alternate, conclude, measure, ratio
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
    mfu: float = 0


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
                "epochs": 2,
                "global_batch_sequences": self.size.sequences_a_step,
                "micro_batch_sequences": self.size.sequences_a_pass,
            },
        )
        job = load_job(self.job)
        self.dataset = open_dataset(prepare(job, Session("direct")).dataset.key, job.storage)
        self.rows = list(self.dataset)
        (folder / "rows.json").write_text(json.dumps(self.rows))

    def aios(self, *overrides: str) -> Epoch:
        done = measure("-m", "aios_ray", "train", self.job, *overrides, "--json")
        lines = Path(json.loads(done.output)["metrics"]).read_bytes().splitlines()
        measure("-m", "aios_ray", "runs", "rm", "job", "--storage", self.folder / "storage")
        steps = [step for step in map(json.loads, lines) if step["epoch"] == 2]

        def total(name: str) -> float:
            return sum(step[name] for step in steps)

        found = total("rows"), total("tokens"), total("trained_tokens")
        assert found == (len(self.rows), self.dataset.tokens, self.dataset.trained_tokens)
        mfu = sum(step.get("mfu", 0) * step["seconds"] for step in steps) / total("seconds")
        return Epoch(total("seconds"), len(steps), done.megabytes, total("data_wait_seconds"), mfu)

    def trl(self, **settings: object) -> Epoch:
        done = measure(
            SCRIPTS / "trl_train.py", self.model, self.conversations, json.dumps(settings), python=PEERS
        )
        return self._checked(done, same_labels="assistant_only_loss" in settings)

    def trainer(self, way: str, tokens_a_pass: int) -> Epoch:
        rows = round(tokens_a_pass * len(self.rows) / self.dataset.tokens)
        passes = self.size.sequence_length * self.size.sequences_a_step // tokens_a_pass
        done = measure(SCRIPTS / "trainer.py", self.model, self.folder / "rows.json", way, rows, passes)
        return self._checked(done, same_labels=True)

    def _checked(self, done: Measured, same_labels: bool) -> Epoch:
        epoch = json.loads(done.output.splitlines()[-1])
        assert sorted(epoch["rows"]) == sorted(row["input_ids"] for row in self.rows), "other rows"
        assert not same_labels or epoch["labels"] == self.dataset.trained_tokens, "other labels"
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


def beside_trainer(contest: Contest, also_compiled: bool) -> Sides:
    """Trainer keeps the logits of every token, and a pass of the longest rows must fit in memory too."""
    tokens = contest.size.sequence_length
    return {
        "aios": contest.aios,
        **({"aios, compiled": partial(contest.aios, "train.compile=true")} if also_compiled else {}),
        "Trainer, grouped by length": partial(contest.trainer, "grouped", tokens),
        "Trainer, flattened": partial(contest.trainer, "flattened", tokens),
    }


def take_turns(sides: Sides, repeats: int) -> dict[str, list[Epoch]]:
    """Of the peer's two tuned ways, only the faster goes on after the first round."""
    first = alternate(sides, 1)
    tuned = [name for name in sides if name != DEFAULTS and not name.startswith("aios")]
    slower = max(tuned, key=lambda name: first[name][0].seconds)
    later = alternate({name: side for name, side in sides.items() if name != slower}, repeats - 1)
    return {name: first[name] + later.get(name, []) for name in sides}


def main(size: str = "small", repeats: str = "3") -> None:
    os.environ.update(KEEP_MEMORY)
    with tempfile.TemporaryDirectory() as folder:
        contest = Contest(Path(folder), size)
        sides = beside_trl(contest) if contest.size.tokenizer else beside_trainer(contest, size == "1b")
        epochs = take_turns(sides, int(repeats))
    rows, tokens, trained = len(contest.rows), contest.dataset.tokens, contest.dataset.trained_tokens
    print(f"An epoch has {rows:,} rows and {tokens:,} tokens, of which {trained:,} are the assistant's.")
    seconds = {name: [epoch.seconds for epoch in own] for name, own in epochs.items()}
    # The arithmetic that the rows need is the same on every side, so MFU follows from the time.
    busy = median(epoch.mfu * epoch.seconds for epoch in epochs["aios"])
    for name, own in epochs.items():
        rates = ", ".join(f"{trained / each:,.0f}" for each in seconds[name])
        print(
            f"  {name}: {rates} trained tokens a second; "
            f"{own[0].steps} steps; peak {max(epoch.megabytes for epoch in own):,.0f} MB on the host; "
            + (f"MFU {busy / median(seconds[name]):.1%}" if busy else "no MFU on this device")
        )
    ranking = sorted(seconds, key=lambda name: median(seconds[name]))
    our_best, their_best = (
        next(name for name in ranking if name.startswith("aios") == ours) for ours in (True, False)
    )

    def against(peer: str, least: float) -> Target:
        return ratio(f"train, against {peer}", seconds[peer], seconds["aios"], least)

    waiting = median(100 * epoch.waited / epoch.seconds for epoch in epochs["aios"])
    conclude(
        [
            *([against(DEFAULTS, 1.5)] if DEFAULTS in sides else []),
            against(their_best, 0 if size == "tiny" else 1),
            Target("percent of a step spent waiting for data", waiting, most=1),
            *([Target("percent MFU", 100 * busy / median(seconds[our_best]), least=45)] if busy else []),
        ]
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
