"""What every tree of files can do."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aios_ray.errors import AiosError
from aios_ray.sources import names
from aios_ray.sources.file_formats import NAMED_FORMATS
from aios_ray.sources.files import File, LocalFile
from aios_ray.sources.formats import documents, explained, streams
from aios_ray.sources.memory import Recall, remembering
from aios_ray.sources.pieces import PIECE_BYTES, Part

_STORAGE_FOLDERS = ("shards", "datasets", "tokenizers", "runs", "leases", "uploads", "logs", "open_instruct")
_NOTES_BYTES = 64 << 20


class Tree(ABC):
    uri: str
    keys: list[str]
    """Every file, in row order."""
    passed_over: Sequence[str] = ()
    """Folders that were not listed, although they could hold data."""

    @abstractmethod
    def url(self, key: str) -> str: ...

    @abstractmethod
    def file(self, key: str, format: str, recall: Recall) -> File: ...

    def files(self, keys: Sequence[str], format: str | None = None) -> list[File]:
        """`format` overrides what the names say."""
        with remembering() as recall:
            return [_refined(self.file(key, self._format(key, format), recall), recall) for key in keys]

    def notes(self, key: str) -> bytes:
        """The content of a file that describes the data, or nothing if there is none."""
        if key not in self.keys:
            return b""
        with remembering() as recall:
            return self.file(key, "text", recall).head(_NOTES_BYTES)

    def json(self, key: str) -> dict[str, Any] | None:
        try:
            fields = json.loads(self.notes(key))
        except (ValueError, RecursionError):
            return None
        return fields if isinstance(fields, dict) else None

    def _format(self, key: str, given: str | None) -> str:
        if format := given or names.format_of(self.url(key)):
            return format
        if names.is_archive(key):
            raise AiosError(
                f"{self.url(key)} is an archive or a spreadsheet. Unpack it, or export it as CSV."
            )
        raise AiosError(
            f"The name of {self.url(key)} does not say what it holds. Set `format` beside `path` to one of "
            f"{', '.join(NAMED_FORMATS)}."
        )


def storage_prefixes(inside: str | None) -> tuple[str, ...]:
    """The keys that belong to a job's storage, given its path inside the tree ("" for the tree itself)."""
    if inside is None:
        return ()
    return (f"{inside}/",) if inside else tuple(f"{folder}/" for folder in _STORAGE_FOLDERS)


def _refined(file: File, recall: Recall) -> File:
    """A .json that holds lines can be cut, and a .jsonl that holds an array cannot.

    Finding out takes a request, so a remote file is asked only if it is a .json that is large enough to cut.
    """
    worth_asking = isinstance(file, LocalFile) or (file.format == "json" and file.size > PIECE_BYTES)
    if file.format not in ("json", "jsonl") or file.compression or not worth_asking:
        return file

    def layout() -> str:
        with explained(Part(file, 0, file.size)):
            return "json" if documents.is_document(next(streams.chunks(file, 0, 1), b"")) else "jsonl"

    return replace(file, format=recall(f"layout {file.name}", file.identity, layout))
