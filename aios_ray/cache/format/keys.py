"""The names of things in the cache. No path, time or worker count enters any of them."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from aios_ray.cache.mixing.selection import SELECTION_VERSION, LengthRule
from aios_ray.job import Source
from aios_ray.job.data import TrainOn
from aios_ray.job.source import AMOUNTS
from aios_ray.sources import Piece

NAME = "[0-9a-f]{32}"
SHARD_KEY = re.compile(rf"shards/{NAME}/({NAME})(-\d+)?\.parquet")
BUNDLE_KEY = re.compile(rf"tokenizers/({NAME})\.zip")


def digest(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]


class Recipe(msgspec.Struct, frozen=True):
    """All that decides how a sample becomes tokens. Each `name` is hashed, so it outlives its attribute's."""

    tokenizer: str = msgspec.field(name="tokenizer")
    """The digest of the tokenizer's files, the template, its arguments, `add_bos` and the reserved slots."""
    reader: dict[str, Any] = msgspec.field(name="reader")
    train_on: TrainOn = msgspec.field(name="train_on")
    engine: str = msgspec.field(name="engine")
    transform_version: int = msgspec.field(name="transform_version")

    @property
    def name(self) -> str:
        return digest(self)


def shard_names(recipe: Recipe, pieces: Sequence[Piece]) -> list[str]:
    """The name of each piece's first shard. A piece too large for one goes on in `<name>-1`, `<name>-2`..."""
    recipe_name = recipe.name
    return [hashlib.sha256(f"{recipe_name} {piece.identity}".encode()).hexdigest()[:32] for piece in pieces]


def numbered(name: str, number: int) -> str:
    return f"{name}-{number}" if number else name


def first_of(name: str) -> str:
    return name.partition("-")[0]


def amount_of(source: Source) -> dict[str, float]:
    """The settings that choose among a source's rows."""
    amount = source.model_dump(include={*AMOUNTS, "limit", "eval_rows"})
    return {name: value for name, value in amount.items() if value and (name, value) != ("fraction", 1)}


def dataset_key(sources: Sequence[tuple[Sequence[str], Source]], seed: int, rule: LengthRule) -> str:
    """`sources` has the shard names and the settings of each source."""
    amounts = [[names, json.dumps(amount_of(source), sort_keys=True)] for names, source in sources]
    return digest([amounts, seed, rule, SELECTION_VERSION])


def shard_key(recipe_name: str, name: str) -> str:
    return f"shards/{recipe_name}/{name}.parquet"


def bundle_key(tokenizer_digest: str) -> str:
    return f"tokenizers/{tokenizer_digest}.zip"


def dataset_folder(key: str) -> str:
    return f"datasets/{key}"
