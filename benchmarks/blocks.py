"""Blocks for 2.1M and 21M lines, against reading all lines into a list and writing them out.

Usage: python -m benchmarks.blocks [LINES]

Both sides are whole processes on the same file. At the default size this needs about 5 GB of disk, and
the list needs about 3 GB of memory. The exit status is 1 if a target is missed.
"""

import json
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import Target, conclude, measure

LINES = 2_119_719
MAX_MEGABYTES = 300

WITH_A_LIST = """
import pathlib, sys
source, target = map(pathlib.Path, sys.argv[1:])
with source.open(encoding="utf-8") as file:
    samples = [text for line in file if (text := line.strip())]
for first in range(0, len(samples), 100_000):
    block = target / f"block_{first // 100_000}"
    block.mkdir(parents=True)
    (block / "samples.txt").write_text("\\n".join(samples[first : first + 100_000]) + "\\n", encoding="utf-8")
"""


def write_lines(path: Path, count: int) -> None:
    """About 80 bytes a line. One line in fifty is not ASCII, and one in ten is followed by a blank one."""
    chance = random.Random(0)
    words = ["once", "upon", "a", "time", "there", "was", "little", "fox", "who", "liked", "to", "play"]
    endings = [
        " ".join(chance.choices(words, k=chance.randint(6, 24)))
        + ("’s" if number % 50 == 0 else "")
        + (".\n\n" if number % 10 == 0 else ".\n")
        for number in range(10_000)
    ]
    path.parent.mkdir()
    with path.open("w", encoding="utf-8") as file:
        for first in range(0, count, len(endings)):
            file.write("".join(f"{n} {end}" for n, end in zip(range(first, count), endings, strict=False)))
        file.flush()
        os.fsync(file.fileno())


def compare(count: int) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory() as temporary:
        data, listed = Path(temporary, "data"), Path(temporary, "listed")
        write_lines(data / "stories.txt", count)
        list_seconds, list_megabytes, _ = measure("-c", WITH_A_LIST, data / "stories.txt", listed)
        last = f"block_{(count - 1) // 100_000}/samples.txt"
        expected = (listed / last).read_bytes()
        shutil.rmtree(listed)
        seconds, megabytes, _ = measure("-m", "aios_ray", "preprocess-dataset", data)
        assert json.loads((data / "dataset_info.json").read_bytes())["total_samples"] == count
        assert (data / last).read_bytes() == expected
    print(
        f"{count:>11,} lines: aios {seconds:5.1f} s, {megabytes:4.0f} MB; "
        f"a list {list_seconds:5.1f} s, {list_megabytes:5.0f} MB"
    )
    return seconds, megabytes, list_seconds


def main() -> None:
    os.environ.pop("RAY_ADDRESS", None)
    count = int(sys.argv[1]) if len(sys.argv) > 1 else LINES
    small_seconds, small_megabytes, _ = compare(count)
    seconds, megabytes, list_seconds = compare(10 * count)
    conclude(
        [
            Target("time at ten times the lines", seconds / small_seconds, most=11),
            Target("memory at ten times the lines", megabytes / small_megabytes, most=1.25),
            Target(f"memory against {MAX_MEGABYTES} MB", megabytes / MAX_MEGABYTES, most=1),
            Target("time against the list", seconds / list_seconds, most=1),
        ]
    )


if __name__ == "__main__":
    main()
