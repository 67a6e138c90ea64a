"""Preparing on one and on two Ray nodes, and what 10,000 pieces cost the driver.

Usage: scripts/isolate python -m benchmarks.scaling

Each node is held to a core of its own. The head and the driver share those cores.
"""

import json
import os
import tempfile
from pathlib import Path

import psutil

from benchmarks.cold import Preparing
from benchmarks.inputs import write_conversations
from benchmarks.measure import Target, alternate, conclude, measure, ratio
from tests.support import servers

SAMPLES, REPEATS, PIECES = 400_000, 3, 10_000

# Tiny pieces that the driver takes for as much work as real ones, so that it makes the same Ray tasks.
MANY_PIECES = """
import json, sys, time
from aios_ray.cache.build import sharding
from aios_ray.executors.executor import Executor
from aios_ray.job import load_job
from aios_ray.pipeline.prepare import prepare
from aios_ray.sources import pieces
sharding._BYTES_A_SECOND["auto"] *= int(sys.argv[2]) / pieces.PIECE_BYTES
pieces.PIECE_BYTES = int(sys.argv[2])
with Executor("ray") as executor:
    executor.connect_to_ray()
    started = time.process_time()
    prepared = prepare(load_job(sys.argv[1]), executor)
    seconds = time.process_time() - started
manifest = len(prepared.dataset.manifest.encoded())
print(json.dumps({"pieces": prepared.shards_built, "seconds": seconds, "manifest": manifest}))
"""


def pin(node: psutil.Process, core: int) -> None:
    for process in (node, *node.children(recursive=True)):
        for thread in process.threads():
            os.sched_setaffinity(thread.id, {core})


def on_nodes(ours: Preparing, nodes: int) -> tuple[float, float]:
    """The seconds of the whole command, and the shards a second once every node has written one."""
    with tempfile.TemporaryDirectory() as logs, servers.ray_cluster(Path(logs), nodes) as cluster:
        for node, core in zip(cluster.nodes, sorted(os.sched_getaffinity(0)), strict=False):
            pin(psutil.Process(node.pid), core)
        seconds = ours.cold("ray", cluster.env).seconds
    written = sorted(path.stat().st_mtime for path in ours.storage.rglob("*.parquet"))[nodes - 1 :]
    rate = (len(written) - 1) / (written[-1] - written[0])
    print(f"  nodes {nodes}: {seconds:.1f} s; {rate:.2f} shards a second", flush=True)
    return seconds, rate


def driver_cost(folder: Path) -> list[Target]:
    data = write_conversations(folder / "few.jsonl", 5 * PIECES)
    job = Preparing(folder, data).job
    with servers.ray_cluster(folder) as cluster:
        run = measure("-c", MANY_PIECES, job, data.stat().st_size // PIECES, env=cluster.env)
    result = json.loads(run.output.splitlines()[-1])
    print(f"{result['pieces']:,} pieces: {run.seconds:.0f} s; the driver peaks at {run.megabytes:.0f} MB")
    return [
        Target("the driver's CPU a piece, ms", 1000 * result["seconds"] / result["pieces"]),
        Target("the manifest's bytes a piece", result["manifest"] / result["pieces"]),
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ours = Preparing(folder, write_conversations(folder / "chat.jsonl", SAMPLES))
        runs = alternate({"one node": lambda: on_nodes(ours, 1), "two": lambda: on_nodes(ours, 2)}, REPEATS)
        (one, one_s_rate), (two, two_s_rate) = (zip(*side, strict=True) for side in runs.values())
        conclude(
            [
                ratio("two nodes against one, the whole command", one, two),
                ratio("two nodes against one, while they tokenize", two_s_rate, one_s_rate),
                *driver_cost(folder),
            ]
        )


if __name__ == "__main__":
    main()
