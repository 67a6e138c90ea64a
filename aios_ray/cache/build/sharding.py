"""Getting every shard of a request into the storage, and keeping what the tasks say of each."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from aios_ray import console
from aios_ray.cache.build import leases
from aios_ray.cache.build.request import DatasetRequest, ListedSource
from aios_ray.cache.build.tokenize_task import PieceSpec, ShardResult, TokenizeTask
from aios_ray.cache.format import keys
from aios_ray.cache.format.manifest import Count, FileEntry, ShardEntry
from aios_ray.cache.mixing.shard_stats import ShardStats
from aios_ray.sources.names import storable
from aios_ray.tasks import TaskRunner

_BYTES_A_SECOND = {"auto": 10e6, "reference": 2e6}
"""What one core tokenizes, roughly. This only decides where the tasks run."""
SURVEY_SECONDS = 0.01


@dataclass
class SourceShards:
    """A source's shards in order, up to its `limit`. `surveys` always match what the entries select."""

    listed: ListedSource
    files: list[FileEntry] = field(default_factory=list)
    shards: list[ShardEntry] = field(default_factory=list)
    surveys: list[ShardStats] = field(default_factory=list)
    withheld: int = 0
    """Rows in neither split, because they repeat or continue a held-out one."""
    pieces_done: int = 0
    samples: int = 0
    _lines_before: int = 0

    @property
    def samples_left(self) -> int | None:
        return self.listed.settings.limit and self.listed.settings.limit - self.samples

    def next_tasks(self) -> list[PieceSpec]:
        """All pieces; under a limit, about as many as should still be needed."""
        listed, left, done = self.listed, self.samples_left, self.pieces_done
        count = (
            len(listed.pieces)
            if left is None
            else math.ceil(left * done / self.samples)
            if self.samples
            else done + 1
        )
        wanted = slice(done, done + count)
        return [
            PieceSpec(listed.recipe, *pair, left)
            for pair in zip(listed.names[wanted], listed.pieces[wanted], strict=True)
        ]

    def add(self, task: PieceSpec, shards: list[ShardResult]) -> None:
        self.pieces_done += 1
        if self.samples_left == 0:
            return
        parts = []
        for part in task.piece.parts:
            if not part.continues:
                self.files.append(FileEntry(storable(part.name), part.identity, part.unit))
                self._lines_before = 0
            parts.append((len(self.files) - 1, self._lines_before))
        self._lines_before += (shards[-1].header.units or [0])[-1]
        for made in shards:
            left, survey = self.samples_left, made.survey
            if left == 0:
                break
            cut = left if left is not None and left < survey.samples else None
            self.shards.append(
                ShardEntry(
                    made.header.name,
                    made.header.digest,
                    parts,
                    Count(survey.rows, survey.tokens),
                    samples=cut,
                )
            )
            self.surveys.append(survey)
            self.samples += cut or survey.samples


@dataclass
class ShardCounts:
    built: int = 0
    reused: int = 0
    engines: Counter[str] = field(default_factory=Counter)

    def add(self, shards: Sequence[ShardResult]) -> None:
        self.engines.update(made.engine for made in shards if made.engine)
        self.built = self.engines.total()
        self.reused += sum(not made.engine for made in shards)


def make_shards(
    request: DatasetRequest, sentinel: str, runner: TaskRunner, status: dict[str, Any]
) -> tuple[list[SourceShards], ShardCounts]:
    step = TokenizeTask(request.storage.uri, sentinel, request.choice)
    sources, tally = [SourceShards(listed) for listed in request.sources], ShardCounts()
    stored = request.stored()
    unfinished = sorted({keys.digest(s.names) for s in request.sources if not stored.issuperset(s.names)})
    with ExitStack() as held:
        # Datasets that differ but share a source wait for each other here. One order rules out a deadlock.
        for name in unfinished:
            held.enter_context(leases.holding(request.storage, name, status))
        if unfinished:
            stored = request.stored()
        while wave := [(source, task) for source in sources for task in source.next_tasks()]:
            results = run_pieces(step, [task for _, task in wave], stored, runner, tally, status)
            for source, task in wave:
                source.add(task, results[task.name, task.limit])
            stored.update(task.name for _, task in wave)
    return sources, tally


def run_pieces(
    step: TokenizeTask,
    tasks: list[PieceSpec],
    stored: set[str],
    runner: TaskRunner,
    tally: ShardCounts,
    status: dict[str, Any],
) -> dict[tuple[str, int | None], list[ShardResult]]:
    """What each task made, by its name and limit. A piece that is listed twice is done once."""
    tasks = list({(task.name, task.limit): task for task in tasks}.values())
    new = [task for task in tasks if task.name not in stored]
    seconds = (
        sum(task.piece.size / _BYTES_A_SECOND[task.recipe.engine] for task in new)
        + len(tasks) * SURVEY_SECONDS
    )
    title, counted = ("Tokenizing", new) if new else ("Checking shards", tasks)
    results = {}
    with console.progress(title, sum(task.piece.size for task in counted), "byte") as progress:
        status["doing"] = title.lower()
        for position, shards in runner.run(step, tasks, seconds, "tokenize"):
            task = tasks[position]
            results[task.name, task.limit] = shards
            tally.add(shards)
            if not new or task.name not in stored:
                progress.advance(task.piece.size)
                status["doing"] = f"{title.lower()}, {progress.status()}"
    return results
