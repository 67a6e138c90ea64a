"""Tokenize fine-tuning data once into a shared cache, then train on it. See docs/python.md for this API."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from aios_ray.errors import AiosError, UsageError

if TYPE_CHECKING:
    from aios_ray.cache.read.dataset import Dataset

__all__ = ["AiosError", "UsageError", "open_dataset"]


def open_dataset(
    key: str, storage: str | Path | None = None, split: Literal["train", "eval"] = "train"
) -> "Dataset":
    """Open the prepared dataset `key` as a sequence of `{"input_ids": [...], "labels": [...]}`.

    A label is -100 where the token is not trained. `storage` defaults as in a job file.
    """
    from aios_ray.cache.maintenance.health import mark_used
    from aios_ray.cache.read.dataset import Dataset
    from aios_ray.folders import default_storage
    from aios_ray.storage import open_storage

    dataset = Dataset.open(open_storage(storage or default_storage()), key, split)
    mark_used(dataset.storage, dataset.manifest)
    return dataset
