"""open-instruct's two functions that return a tokenized dataset."""

import importlib.util
import re
import tempfile
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from aios_ray import console, folders
from aios_ray.cache.format import keys
from aios_ray.dataset_transformation._call import DatasetCall
from aios_ray.dataset_transformation._columns import DATASET_ORIGIN_KEY
from aios_ray.dataset_transformation._config import TokenizerConfig, job_settings
from aios_ray.dataset_transformation._errors import NotSupported, WrongCall, as_value_errors
from aios_ray.dataset_transformation._mixer import read_mixer
from aios_ray.dataset_transformation._store import StoredTable, TableMetadata
from aios_ray.dataset_transformation._transforms import read_transforms
from aios_ray.storage import Storage, open_storage

if TYPE_CHECKING:
    from datasets import Dataset


def get_cached_dataset_tulu_with_statistics(
    dataset_mixer_list: list[str],
    dataset_mixer_list_splits: list[str],
    tc: TokenizerConfig,
    dataset_transform_fn: list[str],
    transform_fn_args: list[dict[str, Any]],
    target_columns: list[str] | None = None,
    dataset_cache_mode: Literal["hf", "local"] = "local",
    dataset_config_hash: str | None = None,
    hf_entity: str | None = None,
    dataset_local_cache_dir: str = "local_dataset_cache",
    dataset_skip_cache: bool = False,
    drop_dataset_source: bool = True,
    dataset_config_seed: int = 42,
    system_prompt_override: str | None = None,
) -> tuple["Dataset", dict[str, Any]]:
    """Return a memory-mapped `datasets.Dataset` and its statistics. The cache may be an `s3://` URI."""
    if importlib.util.find_spec("datasets") is None:
        raise ImportError("This call needs the `datasets` package. Run: pip install datasets")
    if dataset_cache_mode != "local":
        raise NotSupported(
            f'dataset_cache_mode={dataset_cache_mode!r} is not supported. Use "local"; to share the cache '
            "between machines, set dataset_local_cache_dir to an s3:// URI."
        )
    if system_prompt_override:
        console.warn("system_prompt_override has no effect on fine-tuning data, here or in open-instruct.")
    storage = open_storage(
        tempfile.mkdtemp(dir=_temporary_root().name) if dataset_skip_cache else dataset_local_cache_dir
    )
    with as_value_errors():
        if dataset_config_hash and not dataset_skip_cache:
            table, metadata = _table_by_hash(storage, dataset_config_hash)
        else:
            transforms = read_transforms(dataset_transform_fn, transform_fn_args, tc.sft_messages_key)
            entries = read_mixer(dataset_mixer_list, dataset_mixer_list_splits)
            call = DatasetCall(entries, transforms, target_columns, int(dataset_config_seed))
            with job_settings(tc) as settings:
                job = call.job(storage, settings, tc.trust_remote_code)
                table, metadata = call.get_or_build_table(job, is_private=dataset_skip_cache)

    from datasets import Dataset

    dataset = Dataset.from_file(str(table.local_file(metadata)))
    statistics = {name: metadata[name] for name in ("per_dataset_stats", "dataset_order")}
    return dataset.remove_columns(DATASET_ORIGIN_KEY) if drop_dataset_source else dataset, statistics


def get_cached_dataset_tulu(
    dataset_mixer_list: list[str],
    dataset_mixer_list_splits: list[str],
    tc: TokenizerConfig,
    dataset_transform_fn: list[str],
    transform_fn_args: list[dict[str, Any]],
    target_columns: list[str] | None = None,
    dataset_cache_mode: Literal["hf", "local"] = "local",
    dataset_config_hash: str | None = None,
    hf_entity: str | None = None,
    dataset_local_cache_dir: str = "local_dataset_cache",
    dataset_skip_cache: bool = False,
    dataset_config_seed: int = 42,
    system_prompt_override: str | None = None,
) -> "Dataset":
    """Return the dataset of `get_cached_dataset_tulu_with_statistics`, without the statistics."""
    return get_cached_dataset_tulu_with_statistics(**locals())[0]


@cache
def _temporary_root() -> tempfile.TemporaryDirectory[str]:
    """Return a folder that lasts as long as the process, because the caller keeps reading its table."""
    return tempfile.TemporaryDirectory(dir=folders.scratch("open_instruct"), ignore_cleanup_errors=True)


def _table_by_hash(storage: Storage, config_hash: str) -> tuple[StoredTable, TableMetadata]:
    table = StoredTable(storage, config_hash)
    metadata = table.find() if re.fullmatch(keys.NAME, config_hash) else None
    if metadata is None:
        raise WrongCall(
            f"{storage.uri} has no dataset with the hash {config_hash!r}, and open-instruct's own hashes are "
            "not valid here. Call once without dataset_config_hash, which prints the hash."
        )
    return table, metadata
