"""Reading the rows of the steps, a window ahead."""

from collections import defaultdict
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from aios_ray.batching.batch import Batch
from aios_ray.batching.packing import pack
from aios_ray.batching.plan import Plan
from aios_ray.batching.windows import Windows
from aios_ray.cache.read.dataset import Dataset
from aios_ray.cache.read.rows import Rows


def batches(plan: Plan, first_step: int = 1) -> Generator[Batch, None, None]:
    """The whole batch of each step from `first_step` on. At most two windows are in memory."""
    loads: dict[tuple[int, int], Future[Batch]] = {}
    with ThreadPoolExecutor(1, "feed") as reader:
        for step in range(first_step, plan.layout.steps + 1):
            parts = []
            for epoch, window, start, stop in plan.stretches(step):
                places = filter(None, [(epoch, window), plan.window_after(epoch, window)])
                loads = {at: loads.get(at) or reader.submit(_load, plan.windows, *at) for at in places}
                parts.append(loads[epoch, window].result().cut(start, stop))
            yield Batch.joined(parts)


def held_out(dataset: Dataset) -> dict[str, Batch]:
    """All rows of an eval split, packed, under the name of their source."""
    parts = defaultdict(list)
    for segment in dataset.segments:
        if segment.rows:
            rows, each = dataset.load(segment), np.arange(segment.rows)
            part = Batch.empty(rows.lengths, np.arange(segment.rows + 1))
            part.fill(each, rows, each)
            parts[dataset.source_names[segment.source]].append(part)
    return {name: _packed(Batch.joined(found), dataset.max_seq_length) for name, found in parts.items()}


def _packed(loose: Batch, capacity: int) -> Batch:
    order, bounds = pack(loose.lengths, capacity)
    batch = Batch.empty(loose.lengths[order], bounds)
    rows = Rows(loose.tokens, loose.predicted, loose.starts[:-1], loose.lengths)
    batch.fill(np.arange(len(order)), rows, order)
    return batch


def _load(windows: Windows, epoch: int, index: int) -> Batch:
    window = windows.window(epoch, index)
    batch = Batch.empty(window.lengths, window.bounds)
    for origin, segment in enumerate(window.segments):
        places = np.flatnonzero(window.origins == origin)
        batch.fill(places, windows.dataset.load(segment), window.rows[places] - segment.first_row)
    return batch
