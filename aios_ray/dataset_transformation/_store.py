"""Finished tables in the cache folder: `open_instruct/<hash>/`, with the statistics written last."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from aios_ray import folders
from aios_ray.cache import claims, keys, seal
from aios_ray.cache.manifest import STATISTICS
from aios_ray.storage import Directory, Storage

TABLE_FORMAT = 1
"""Part of every table's hash. Raise it with any change that gives other rows or columns."""

Description = dict[str, Any]


class StoredTable:
    def __init__(self, storage: Storage, config_hash: str) -> None:
        self._storage, self._hash = storage, config_hash
        self._rows, self._description = (
            f"open_instruct/{config_hash}/{n}" for n in ("rows.arrow", STATISTICS)
        )

    def find(self) -> Description | None:
        """None unless the table is there and complete."""
        try:
            description: Description = json.loads(self._storage.find(self._description) or b"")
            seal.refuse_newer(self._storage.url(self._description), description["format"], TABLE_FORMAT)
            rows = self._storage.head(self._rows)
            return description if rows and rows.size == description["bytes"] else None
        except (ValueError, KeyError, TypeError):
            return None

    def make_once(self, write: Callable[[Path], Description]) -> Description:
        """Of all the processes that ask at once, one calls `write` and the others wait for it."""
        with claims.holding(self._storage, self._hash, {"doing": "preparing the dataset"}):
            if description := self.find():
                return description
            with tempfile.TemporaryDirectory(dir=folders.scratch("open_instruct")) as folder:
                path = Path(folder, "rows.arrow")
                description = {"format": TABLE_FORMAT, **write(path), "bytes": path.stat().st_size}
                self._storage.put(self._rows, path)
            self._storage.put(self._description, json.dumps(description, indent=2).encode() + b"\n")
        return description

    def local_file(self, description: Description) -> Path:
        """From an object store, each node downloads it once."""
        if isinstance(self._storage, Directory):
            return self._storage.root / self._rows
        folder = folders.scratch(f"open_instruct/{keys.digest([self._hash, description])}")
        path = folder / "rows.arrow"
        with FileLock(folder / "lock"):
            if not path.exists() or path.stat().st_size != description["bytes"]:
                self._storage.download(self._rows, folder / "partial")
                (folder / "partial").replace(path)
        return path
