"""A node's copies of the shards in an object store: each is downloaded once, and all fit in a set size."""

import os
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from aios_ray import folders
from aios_ray.cache.format.manifest import ShardEntry
from aios_ray.cache.format.shard import DamagedShard, Shard
from aios_ray.errors import UsageError
from aios_ray.storage import Directory, Storage, is_uri

_DEFAULT_GB = 20


def read_shard(storage: Storage, key: str, entry: ShardEntry, tokens: bool = True) -> Shard:
    """Read a shard from the node's copy or from the storage, and check it against `entry`."""

    def decode(data: bytes | None) -> Shard:
        return Shard.decoded(data, storage.url(key), entry.name, entry.digest, tokens)

    if not is_uri(storage.uri):
        return decode(storage.find(key))
    copies = Directory(folders.scratch("shards"))
    copy = copies.root / f"{entry.digest}.parquet"
    with FileLock(folders.scratch("locks") / f"shard-{entry.digest[:2]}"):
        with suppress(OSError, DamagedShard):
            shard = decode(copy.read_bytes())
            os.utime(copy)
            return shard
        data = storage.find(key)
        shard = decode(data)
        with suppress(OSError):  # With no room for a copy, the next reader downloads again.
            if data and _make_room(copies.root, len(data)):
                copy.write_bytes(data)
        return shard


def _make_room(folder: Path, size: int) -> bool:
    """Remove the least recently used copies until `size` more bytes fit, and tell whether they do."""
    try:
        room = float(os.environ.get("AIOS_LOCAL_COPY_GB", _DEFAULT_GB)) * 1e9 - size
    except ValueError:
        raise UsageError("AIOS_LOCAL_COPY_GB must be a number of gigabytes, such as 20.") from None
    for entry in sorted(Directory(folder).entries(), key=lambda entry: -entry.modified):
        if entry.size <= room:
            room -= entry.size
        else:
            (folder / entry.key).unlink(missing_ok=True)
    return room >= 0
