"""The table of file formats. The package's docstring says how to add one."""

from typing import NamedTuple


class FileFormat(NamedTuple):
    suffixes: tuple[str, ...]
    unit: str
    """What a place in such a file counts."""
    is_splittable: bool
    """Whether its reader can start at any byte, so that a large file becomes several pieces."""
    is_columnar: bool = False
    """Whether it is a binary table. Such a file is never empty, and a job makes no blocks of it."""
    expansion: int = 1
    """About how many bytes of text one of its bytes holds."""


FILE_FORMATS = {
    "text": FileFormat(("txt", "text"), "line", is_splittable=True),
    "jsonl": FileFormat(("jsonl", "ndjson", "jsonlines"), "line", is_splittable=True),
    "json": FileFormat(("json",), "record", is_splittable=False),
    "csv": FileFormat(("csv",), "line", is_splittable=False),
    "tsv": FileFormat(("tsv",), "line", is_splittable=False),
    "parquet": FileFormat(("parquet", "pq"), "row", is_splittable=True, is_columnar=True, expansion=2),
    "arrow": FileFormat(("arrow", "feather"), "row", is_splittable=False, is_columnar=True),
    "block": FileFormat((), "line", is_splittable=True),  # Known by its whole name: block_N/samples.txt.
}
"""By the name that a source's `format` setting takes. The names are hashed into the cache."""

NAMED_FORMATS = {name: format for name, format in FILE_FORMATS.items() if format.suffixes}
"""Those that a user can choose."""
