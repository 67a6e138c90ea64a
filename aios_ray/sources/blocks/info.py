"""`dataset_info.json`. It is written last, so it is what makes blocks count."""

from typing import Any

import msgspec

from aios_ray.errors import refuse_newer
from aios_ray.sources.names import block_key
from aios_ray.sources.trees.base import Tree

INFO = "dataset_info.json"
WORK = ".aios-work"
JOURNAL = f"{WORK}/journal.json"
"""While it exists, the blocks around it are incomplete."""
FORMAT = 1
SAMPLES_PER_BLOCK = 100_000

_MAKER = "AI-OS dataset preprocessor"


class Range(msgspec.Struct, array_like=True):
    """A part of a raw file, and how much it gave."""

    start: int
    end: int
    samples: int
    units: int


class RawFile(msgspec.Struct):
    path: str
    identity: str
    ranges: list[Range]


class Info(msgspec.Struct, kw_only=True):
    dataset_name: str = ""
    total_samples: int
    samples_per_block: int
    total_blocks: int
    ascii_only: bool = False
    preprocessed_by: str = _MAKER
    structure: str = "block_N/samples.txt format"
    # AI-OS itself writes none of the rest.
    format_version: int = 0
    reader_version: int = 0
    unreadable_samples: int = 0
    dropped_non_ascii: int = 0
    block_identities: list[str] = []
    raw_files: list[RawFile] = []

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=2) + b"\n"


def read_info(tree: Tree) -> Info | None:
    """None if there is none, or if it is damaged or somebody else's."""
    fields: dict[str, Any] = tree.json(INFO) or {}
    if fields.get("preprocessed_by", _MAKER if block_key(0) in tree.keys else None) != _MAKER:
        return None
    version = fields.get("format_version")
    if "preprocessed_by" in fields and isinstance(version, int):
        refuse_newer(tree.url(INFO), version, FORMAT)
    try:
        info = msgspec.convert(fields, Info)
    except msgspec.ValidationError:
        return None
    return info if info.samples_per_block > 0 and info.total_blocks > 0 else None


def is_foreign(tree: Tree) -> bool:
    """Hugging Face and LLaMA-Factory use the same name. Beside blocks, one that is not JSON is ours, cut."""
    if INFO not in tree.keys or read_info(tree):
        return False
    fields = tree.json(INFO)
    return block_key(0) not in tree.keys or (fields is not None and fields.get("preprocessed_by") != _MAKER)
