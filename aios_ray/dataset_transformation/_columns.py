"""The names of the columns, and the types of those that come from the source."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from aios_ray.cache.read.rows import NOT_TRAINED

INPUT_IDS_KEY = "input_ids"
INPUT_IDS_PROMPT_KEY = "input_ids_prompt"
ATTENTION_MASK_KEY = "attention_mask"
LABELS_KEY = "labels"
DATASET_ORIGIN_KEY = "dataset_source"
DEFAULT_SFT_MESSAGES_KEY = "messages"
MASKED_TOKEN_VALUE = NOT_TRAINED
TOKENIZED_SFT_DATASET_KEYS = [INPUT_IDS_KEY, ATTENTION_MASK_KEY, LABELS_KEY]
TOKENIZED_SFT_DATASET_KEYS_WITH_SOURCE = [*TOKENIZED_SFT_DATASET_KEYS, DATASET_ORIGIN_KEY]
INDEX_KEY = "index"

TOKEN_TYPES = {
    INPUT_IDS_KEY: pa.list_(pa.int32()),
    INPUT_IDS_PROMPT_KEY: pa.list_(pa.int64()),
    ATTENTION_MASK_KEY: pa.list_(pa.int8()),
    LABELS_KEY: pa.list_(pa.int64()),
}

Record = dict[str, Any]


def column_types(batches: Iterable[Sequence[Record]]) -> dict[str, pa.DataType]:
    """Return for each column a type that holds all its values, which is JSON where no other does."""
    types: dict[str, pa.DataType] = {}
    for records in batches:
        for name in dict.fromkeys(name for record in records for name in record):
            known = types.get(name, pa.null())
            try:
                found = pa.array([record.get(name) for record in records]).type
                both = [pa.schema({name: known}), pa.schema({name: found})]
                types[name] = pa.unify_schemas(both, promote_options="permissive").types[0]
            except (pa.ArrowException, OverflowError):
                types[name] = pa.json_()
    return types


def column_of(records: Sequence[Record], name: str, kind: pa.DataType) -> pa.Array:
    values = [record.get(name) for record in records]
    if kind == pa.json_():
        values = [None if value is None else json.dumps(value, default=str) for value in values]
    return pa.array(values, kind)
