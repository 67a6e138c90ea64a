"""Timing whole processes side by side, and holding the ratios to targets."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

ROOT = Path(__file__).parents[1]
PEERS = ROOT / ".peers/bin/python"
"""The interpreter of the peers' own environment, which `make bench` installs."""
RESULTS = ROOT / "benchmarks/results"
CORES = len(os.sched_getaffinity(0))

_SAMPLE_SECONDS = 0.5

T = TypeVar("T")


class Measured(NamedTuple):
    seconds: float
    megabytes: float
    """The peak memory of the process and its descendants together. A shared page counts once."""
    output: str


class Target(NamedTuple):
    name: str
    value: float
    least: float = 0
    most: float = float("inf")
    spread: tuple[float, float] | None = None
    """The lowest and the highest of the repeats. A target that has one is a comparison, and is charted."""


def measure(
    *arguments: object, python: object = sys.executable, env: Mapping[str, str] | None = None
) -> Measured:
    """One Python process, from its start to its end."""
    command = list(map(str, (python, *arguments)))
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = psutil.Popen(command, stdout=output, stderr=errors, env={**os.environ, **(env or {})})
        ended, sizes = threading.Event(), [0]
        sampler = threading.Thread(target=_sample_memory, args=(process, ended, sizes))
        sampler.start()
        try:
            _, status = os.waitpid(process.pid, 0)
            seconds = time.perf_counter() - started
        finally:
            ended.set()
            sampler.join()
        output.seek(0), errors.seek(0)
        if status:
            sys.exit(f"{subprocess.list2cmdline(command)[:500]} failed:\n{errors.read()[-5000:]}")
        return Measured(seconds, max(sizes) / 1e6, output.read())


def _sample_memory(root: psutil.Process, ended: threading.Event, sizes: list[int]) -> None:
    """It takes at most a hundredth of a core, or it would slow a side of many processes most."""
    pause = _SAMPLE_SECONDS
    while not ended.wait(pause):
        started = time.thread_time()
        with suppress(psutil.Error):
            family = [root, *root.children(recursive=True)]
            sizes.append(sum(process.memory_full_info().pss for process in family))
        pause = max(_SAMPLE_SECONDS, 100 * (time.thread_time() - started))


def alternate(sides: Mapping[str, Callable[[], T]], repeats: int) -> dict[str, list[T]]:
    """Let the sides take turns, so that a slow spell of the machine meets them all."""
    rounds = [{name: side() for name, side in sides.items()} for _ in range(repeats)]
    return {name: [runs[name] for runs in rounds] for name in sides}


def ratio(name: str, above: Sequence[float], below: Sequence[float], least: float = 0) -> Target:
    """The median of the rounds' ratios. A side that ran only once stands against each run of the other."""
    rounds = max(len(above), len(below))
    ratios = [above[n % len(above)] / below[n % len(below)] for n in range(rounds)]
    return Target(name, statistics.median(ratios), least, spread=(min(ratios), max(ratios)))


def seconds_of(runs: Sequence[Measured]) -> list[float]:
    return [run.seconds for run in runs]


def show(runs: Mapping[str, Sequence[Measured]]) -> None:
    for name, own in runs.items():
        times = ", ".join(f"{run.seconds:.2f}" for run in own)
        print(f"  {name}: {times} s; peak {max(run.megabytes for run in own):,.0f} MB", flush=True)


def conclude(targets: Sequence[Target]) -> None:
    """Print the targets, keep the comparisons for the chart, and exit 1 if a target is missed."""
    missed = [target for target in targets if not target.least <= target.value <= target.most]
    for target in targets:
        notes = [
            target.spread and "from {:.2f} to {:.2f}".format(*target.spread),
            target.least and f"at least {target.least:g}",
            target.most < float("inf") and f"at most {target.most:g}",
            target in missed and "MISSED",
        ]
        print(f"{target.name}: {target.value:.2f}", *(f"({note})" for note in notes if note))
    if compared := [target._asdict() for target in targets if target.spread and target.least]:
        RESULTS.mkdir(exist_ok=True)
        (RESULTS / f"{Path(sys.argv[0]).stem}.json").write_text(json.dumps(compared))
    sys.exit(bool(missed))
