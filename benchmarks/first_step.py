"""The time from `aios train` until its first step begins, beside merely loading the model.

Usage: python -m benchmarks.first_step [REPEATS]
"""

import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from aios_ray.runs.metrics import WorkerProgress
from aios_ray.runs.run import PROGRESS, Run
from aios_ray.storage import open_storage
from benchmarks.inputs import CONVERSATIONS
from benchmarks.measure import Target, conclude
from tests.support import SMOLLM2, write_job
from tests.support.servers import kill_tree

FLOOR = "the floor: import torch and transformers, load the model"
_LOAD = f"""
import os, torch, transformers
transformers.AutoModelForCausalLM.from_pretrained({SMOLLM2!r}, dtype=torch.float32)
os._exit(0)
"""


def floor() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", _LOAD], check=True, capture_output=True)
    return time.perf_counter() - started


def first_step(folder: Path, name: str, workers: int) -> float:
    """The workers write their first progress when all is loaded and checked, just before the step."""
    job = write_job(folder, name=name, model={"name_or_path": SMOLLM2}, data={"sources": [CONVERSATIONS]})
    run = Run(open_storage(folder / "storage"), name)
    command = [sys.executable, "-m", "aios_ray", "train", job, f"train.workers={workers}"]
    env = {**os.environ, "AIOS_SCRATCH": str(folder / "scratch")}
    started = time.perf_counter()
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as driver:
        try:
            while not (progress := run.read(PROGRESS, WorkerProgress)) or progress.resumed_from is None:
                assert driver.poll() is None, driver.stderr.read()
                time.sleep(0.05)
            return time.perf_counter() - started
        finally:
            kill_tree(driver.pid)


def main(repeats: int = 3) -> None:
    seconds = defaultdict(list)
    for _ in range(repeats):
        seconds[FLOOR].append(floor())
        for workers, who in [(1, "one worker"), (2, "two workers")]:
            with tempfile.TemporaryDirectory() as folder:
                for cache in ("cold", "hit"):
                    seconds[f"{who}, {cache}"].append(first_step(Path(folder), cache, workers))
    for name, times in seconds.items():
        print(f"{name}: {median(times):.1f} s ({min(times):.1f} to {max(times):.1f})")
    over_floor = median(seconds["one worker, hit"]) / median(seconds[FLOOR])
    conclude([Target("one worker on a hit, as a multiple of the floor", over_floor)])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
