"""Finding which of a dataset's files are missing or damaged."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from aios_ray import console, folders
from aios_ray.cache.format import checksums, keys
from aios_ray.cache.format.manifest import (
    LAST_USED,
    DatasetFileEntry,
    Manifest,
    ShardEntry,
    fingerprint_of,
    list_files,
    manifest_key,
)
from aios_ray.cache.format.shard import DamagedShard, Shard
from aios_ray.storage import Directory, Storage, StorageError

_READERS = 16


def find_damage(
    storage: Storage, manifest: Manifest, thorough: bool, also_read: Sequence[str] = ()
) -> list[str]:
    """Return the keys of the dataset's missing or damaged files.

    Unless `thorough`, this costs a listing, and reads only `also_read` and the files that were written since
    they were last known to be good.
    """
    stored = list_files(storage, manifest)
    expected: dict[str, ShardEntry | DatasetFileEntry] = {
        f"{manifest.folder}/{n}": s for n, s in manifest.files.items()
    }
    expected |= manifest.shards()
    fingerprints = {key: fingerprint_of(stored[key]) for key in expected if key in stored}
    must_read = set(expected if thorough else also_read)
    suspects = [
        key
        for key, fingerprint in fingerprints.items()
        if key in must_read or fingerprint != expected[key].fingerprint
    ]
    damage = [key for key in [*expected, manifest_key(manifest.key)] if key not in stored]
    # Only builders read the bundle, and one that is missing is made anew.
    bundle = keys.bundle_key(manifest.tokenizer)
    if (
        (thorough or bundle in also_read)
        and (data := storage.find(bundle)) is not None
        and not checksums.is_intact(data)
    ):
        damage.append(bundle)
    if not suspects:
        return damage

    # A repaired or copied file has a new fingerprint. The manifest never changes, so this machine keeps it.
    memo, name = Directory(folders.scratch("checked")), keys.digest([storage.uri, manifest.key])
    verified: dict[str, int] = {}
    with suppress(msgspec.DecodeError):
        verified = msgspec.json.decode(memo.find(name) or b"{}", type=dict[str, int])
    to_read = [key for key in suspects if key in must_read or verified.get(key) != fingerprints[key]]
    if to_read:
        damage += _read_for_damage(
            storage, {key: expected[key] for key in to_read}, [stored[key].size for key in to_read]
        )
        damaged = set(damage)
        with suppress(StorageError):
            memo.put(
                name, msgspec.json.encode({key: fingerprints[key] for key in suspects if key not in damaged})
            )
    return damage


def _read_for_damage(
    storage: Storage, expected: dict[str, ShardEntry | DatasetFileEntry], sizes: list[int]
) -> list[str]:
    """Read the files, and return the keys of those that do not match their entries."""

    def is_intact(key: str) -> bool:
        data, entry = storage.find(key), expected[key]
        if isinstance(entry, DatasetFileEntry):
            return data is not None and checksums.checksum(data) == entry.checksum
        try:
            Shard.decoded(data, storage.url(key), entry.name, entry.digest, tokens=False)
        except DamagedShard:
            return False
        return True

    damaged: list[str] = []
    with (
        ThreadPoolExecutor(_READERS) as readers,
        console.progress("Checking", sum(sizes), "byte") as progress,
    ):
        try:
            for key, size, intact in zip(expected, sizes, readers.map(is_intact, expected), strict=True):
                damaged += [] if intact else [key]
                progress.advance(size)
        finally:
            readers.shutdown(cancel_futures=True)
    return damaged


def mark_used(storage: Storage, manifest: Manifest) -> bool:
    """Record the time of use for `gc`, and tell whether that worked: a reader may lack the right to write."""
    with suppress(StorageError):
        storage.put(f"{manifest.folder}/{LAST_USED}", f"{time.time():.0f}\n".encode())
        return True
    return False
