"""A cache, on this machine, of digests and Hub listings, so that listing a source again reads nothing."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from aios_ray import folders
from aios_ray.errors import AiosError


class MetadataCache:
    """Holds one value for each key, which is valid for one version of the thing that the key names."""

    def __init__(self, database: sqlite3.Connection | None) -> None:
        self.new_rows: list[tuple[str, str, str]] = []
        self._database = database

    def get_or_compute(self, key: str, version: str, compute: Callable[[], str]) -> str:
        value = self.get(key, version)
        if value is None:
            value = compute()
            self.put(key, version, value)
        return value

    def get(self, key: str, version: str) -> str | None:
        if self._database:
            with suppress(sqlite3.Error):
                query = "SELECT answer FROM answers WHERE subject = ? AND version = ?"
                # Escaped, because a path need not be valid Unicode.
                for (value,) in self._database.execute(query, (ascii(key), version)).fetchall():
                    return value
        return None

    def put(self, key: str, version: str, value: str) -> None:
        self.new_rows.append((ascii(key), version, value))


@contextmanager
def open_metadata_cache() -> Iterator[MetadataCache]:
    """Open the metadata cache, and save its new values on exit.

    Every value can be computed again, so a cache that is damaged or read-only only costs time.
    """
    database = None
    with ExitStack() as stack:
        with suppress(AiosError, sqlite3.Error):
            path = folders.scratch("sources") / "answers-1.sqlite"
            database = stack.enter_context(closing(sqlite3.connect(path)))
            database.execute("CREATE TABLE IF NOT EXISTS answers (subject PRIMARY KEY, version, answer)")
        cache = MetadataCache(database)
        try:
            yield cache
        finally:
            if database and cache.new_rows:
                with suppress(sqlite3.Error), database:
                    database.executemany("REPLACE INTO answers VALUES (?, ?, ?)", cache.new_rows)
