"""Turning each source's amount and hold-out into a quota for each shard. Nothing is tokenized here.

Each pass asks one small question of every shard concerned, on the workers, and adds up the answers.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import accumulate
from typing import NamedTuple, TypeVar

import numpy as np

from aios_ray.cache.build.request import DatasetRequest
from aios_ray.cache.build.sharding import SURVEY_SECONDS, SourceShards
from aios_ray.cache.format import keys
from aios_ray.cache.format.manifest import Count
from aios_ray.cache.format.sentinel import reached_storage
from aios_ray.cache.format.shard import Shard
from aios_ray.cache.mixing import holdout
from aios_ray.cache.mixing.holdout import HELD_OUT_ROW, HeldOut
from aios_ray.cache.mixing.selection import Choice, Draw, view
from aios_ray.cache.mixing.shard_stats import SampleLocation, ShardStats, location_of, stats_of
from aios_ray.errors import AiosError
from aios_ray.tasks import TaskRunner

T = TypeVar("T")

MAX_PASSES = 10_000
_BUCKETS = 1024


class Amount(NamedTuple):
    passes: int
    drawn: list[ShardStats]
    """What each shard gives to the partial pass. Empty if there is none."""


class _Item(NamedTuple):
    key: str
    name: str
    samples: int | None
    draw: Draw | None


@dataclass
class Mixer:
    request: DatasetRequest
    sentinel: str
    runner: TaskRunner

    def __post_init__(self) -> None:
        self._choice = self.request.choice

    def apply_limit(self, source: SourceShards) -> None:
        if source.shards and source.shards[-1].samples is not None:
            self._recount(source, [len(source.shards) - 1])

    def hold_out(self, sources: Sequence[SourceShards]) -> HeldOut:
        """Choose the held-out rows, and take their content out of every source."""
        held_out = np.empty(0, HELD_OUT_ROW)
        for number, source in enumerate(sources):
            held_out = np.concatenate([held_out, self._held_out_of(number, source, held_out["hash"])])
        if len(held_out):
            self._choice = replace(self._choice, excluded=np.unique(held_out["hash"]))
            for source in sources:
                before = sum(shard.whole.rows for shard in source.shards)
                self._recount(source, range(len(source.shards)))
                source.withheld = before - sum(
                    shard.whole.rows + shard.held_out.rows for shard in source.shards
                )
        return held_out

    def take_amount(self, source: SourceShards) -> Amount:
        settings, rows = source.listed.settings, sum(shard.whole.rows for shard in source.shards)
        if settings.trained_tokens:
            passes, rest = divmod(
                settings.trained_tokens, sum(survey.trained_tokens for survey in source.surveys)
            )
            taken = rest and self._rows_for(source, rest)
        else:
            # As written: 0.29 of 100 rows is 29, though the floats' product is just below.
            wanted = settings.rows or int(rows * Fraction(str(settings.fraction or 1)))
            passes, taken = divmod(wanted, rows)
        if passes > MAX_PASSES or not (passes or taken):
            raise AiosError(
                f"The amount of {settings.path} comes to {passes * rows + taken:,} of its {rows:,} "
                f"usable rows. Set an amount between one row and {MAX_PASSES:,} times all of them."
            )
        drawn = dict(self._ask(stats_of, source, taken=taken)) if taken else {}
        for position, found in drawn.items():
            source.shards[position].drawn = Count(found.rows, found.tokens)
        return Amount(passes, [drawn[position] for position in sorted(drawn)])

    def find(self, source: SourceShards, position: int, content_hash: int) -> SampleLocation:
        """The last sample of a shard that has this content."""
        return next(self._ask(partial(_last_with, content_hash=content_hash), source, [position]))[1]

    def _recount(self, source: SourceShards, positions: Sequence[int]) -> None:
        for position, found in self._ask(stats_of, source, positions):
            source.surveys[position] = found
            source.shards[position].whole = Count(found.rows, found.tokens)

    def _held_out_of(self, number: int, source: SourceShards, taken: np.ndarray) -> HeldOut:
        count, seed = source.listed.settings.eval_rows, self.request.seed
        best = np.empty(0, HELD_OUT_ROW)
        if not count:
            return best
        for position, found in self._ask(
            partial(holdout.candidates, count=count, seed=seed, taken=taken), source
        ):
            found = found.copy()
            found["source"], found["shard"] = number, position
            best = holdout.merged(best, found, count, seed)
        if len(best) < count:
            raise AiosError(
                f"{source.listed.settings.path} has {len(best):,} distinct usable rows, too few to hold out "
                f"{count:,}. Lower its eval_rows."
            )
        for position in np.unique(best["shard"]):
            lengths = best["length"][best["shard"] == position]
            source.shards[position].held_out = Count(len(lengths), int(lengths.sum()))
        return np.sort(best, order=["shard", "row"])

    def _rows_for(self, source: SourceShards, trained_tokens: int) -> int:
        """How many rows, in the order of the draw, first reach `trained_tokens`. Each pass narrows it."""
        low, width = 0, sum(shard.whole.rows for shard in source.shards)
        while width > 1:
            width = -(-width // _BUCKETS)
            answers = self._ask(partial(_trained_by_rank, low=low, width=width), source, taken=0)
            reached = np.r_[0, np.cumsum(sum(answer for _, answer in answers))]
            bucket = int(np.searchsorted(reached, trained_tokens)) - 1
            low, trained_tokens = low + bucket * width, trained_tokens - int(reached[bucket])
        return low + 1

    def _ask(
        self,
        question: Callable[[Shard, Choice], T],
        source: SourceShards,
        positions: Sequence[int] | None = None,
        taken: int | None = None,
    ) -> Iterator[tuple[int, T]]:
        positions = range(len(source.shards)) if positions is None else positions
        recipe_name, before = source.listed.recipe.name, [0, *accumulate(s.whole.rows for s in source.shards)]
        items = [
            _Item(
                keys.shard_key(recipe_name, (shard := source.shards[position]).name),
                shard.name,
                shard.samples,
                None if taken is None else Draw(self.request.seed, before[-1], taken, before[position]),
            )
            for position in positions
        ]
        task = partial(_answer, self.request.storage.uri, self.sentinel, question, self._choice)
        for number, answer in self.runner.run(task, items, len(items) * SURVEY_SECONDS, "tokenize"):
            yield positions[number], answer


def _answer(
    location: str, sentinel: str, question: Callable[[Shard, Choice], T], choice: Choice, item: _Item
) -> T:
    storage = reached_storage(location, sentinel)
    shard = Shard.decoded(storage.find(item.key), storage.url(item.key), item.name, tokens=False)
    return question(shard, replace(choice, samples=item.samples, draw=item.draw))


def _trained_by_rank(shard: Shard, choice: Choice, low: int, width: int) -> np.ndarray:
    assert choice.draw
    rows = view(shard.samples, replace(choice, draw=None))
    buckets = (choice.draw.ranks(len(rows)) - low) // width
    inside = (buckets >= 0) & (buckets < _BUCKETS)
    return np.bincount(buckets[inside], rows.trained[inside], _BUCKETS).astype(np.int64)


def _last_with(shard: Shard, choice: Choice, content_hash: int) -> SampleLocation:
    return location_of(shard, int(np.flatnonzero(shard.samples.hashes[: choice.samples] == content_hash)[-1]))
