"""How fast one core turns stored shards into the micro-batches of a worker, and how full they are.

Usage: python -m benchmarks.feed
"""

import tempfile
import time
from pathlib import Path

from aios_ray.batching.feed import batches
from aios_ray.batching.micro_batches import MicroBatching, micro_batches_for_rank
from aios_ray.batching.plan import Plan, build_step_index
from aios_ray.batching.windows import Windows
from aios_ray.executors.executor import Executor
from aios_ray.job import load_job
from aios_ray.pipeline.prepare import prepare
from benchmarks.inputs import CONVERSATIONS
from benchmarks.measure import Target, conclude
from tests.support import SMOLLM2, write_job


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = {"sources": [{"path": CONVERSATIONS, "fraction": 40}]}
        job = load_job(write_job(Path(folder), tokenizer={"name_or_path": SMOLLM2}, data=data))
        dataset, train = prepare(job, Executor("direct")).dataset, job.train
        windows = Windows(dataset, train.seed, train.packing)
        plan = Plan(windows, train.global_batch_sequences, build_step_index(windows, train))
        started = time.process_time()  # Of all threads, so that reading ahead hides nothing.
        for batch in batches(plan):
            micro_batches_for_rank(batch, rank=0, workers=1, batching=MicroBatching(dataset.max_seq_length))
        seconds = time.process_time() - started
    print(f"{dataset.tokens:,} tokens in {windows.per_epoch} windows")
    room = sum(plan.step_index.sequences[0]) * dataset.max_seq_length
    conclude(
        [
            Target("million tokens a second of CPU time", dataset.tokens / seconds / 1e6, least=5),
            Target("percent of each sequence that is filled", 100 * dataset.tokens / room, least=98),
        ]
    )


if __name__ == "__main__":
    main()
