"""Finished tables in the cache folder: `open_instruct/<hash>/`, with the statistics written last."""

import hashlib
import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from aios_ray import folders
from aios_ray.cache.build import leases
from aios_ray.cache.format import checksums, keys
from aios_ray.cache.format.manifest import STATISTICS
from aios_ray.errors import AiosError, refuse_newer
from aios_ray.storage import Directory, Missing, Storage

TABLE_FORMAT = 1
"""Part of every table's hash. Raise it with any change that gives other rows or columns."""

TableMetadata = dict[str, Any]


class StoredTable:
    """An Arrow file of rows and its metadata, under one `dataset_config_hash`."""

    def __init__(self, storage: Storage, config_hash: str) -> None:
        self._storage, self._hash = storage, config_hash
        self._rows, self._metadata = (f"open_instruct/{config_hash}/{n}" for n in ("rows.arrow", STATISTICS))

    def find(self) -> TableMetadata | None:
        """Return the metadata of an intact table, or None. The table is then at `local_file`."""
        data = self._storage.find(self._metadata) or b""
        try:
            metadata: TableMetadata = json.loads(data)
            refuse_newer(self._storage.url(self._metadata), metadata["format"], TABLE_FORMAT)
        except (ValueError, KeyError, TypeError):
            return None
        return metadata if checksums.is_intact(data) and self._fetch(metadata) else None

    def build_once(self, write: Callable[[Path], TableMetadata]) -> TableMetadata:
        """Store the table that `write` makes. Of simultaneous callers, one writes and the others wait."""
        with leases.holding(self._storage, self._hash, {"doing": "preparing the dataset"}):
            if metadata := self.find():
                return metadata
            with tempfile.TemporaryDirectory(dir=folders.scratch("open_instruct")) as folder:
                path = Path(folder, "rows.arrow")
                metadata = {"format": TABLE_FORMAT, **write(path), "checksum": _checksum(path)}
                self._storage.put(self._rows, path)
            text = json.dumps(metadata | {"seal": checksums.PLACEHOLDER}, indent=2) + "\n"
            self._storage.put(self._metadata, checksums.fill_in(text.encode()))
            if metadata := self.find():
                return metadata
        raise AiosError(f"{self._storage.url(self._rows)} does not read back as written. Check the storage.")

    def local_file(self, metadata: TableMetadata) -> Path:
        if isinstance(self._storage, Directory):
            return self._storage.root / self._rows
        return folders.scratch(f"open_instruct/{keys.digest([self._hash, metadata])}") / "rows.arrow"

    def _fetch(self, metadata: TableMetadata) -> bool:
        """Tell whether `local_file` is intact. From an object store, each node downloads it once."""
        path, checksum = self.local_file(metadata), metadata["checksum"]
        if isinstance(self._storage, Directory):
            return _checksum(path) == checksum
        with FileLock(path.with_name("lock")), suppress(Missing):
            if _checksum(path) == checksum:
                return True
            self._storage.download(self._rows, path.with_name("partial"))
            return _checksum(path.with_name("partial").replace(path)) == checksum
        return False


def _checksum(path: Path) -> str | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    return None
