"""Finding which of a dataset's files are missing or damaged."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from aios_ray import console, folders
from aios_ray.cache.format import checksums, keys
from aios_ray.cache.format.manifest import LAST_USED, Manifest, ShardEntry, Stored, manifest_key, stamp_of
from aios_ray.cache.format.shard import DamagedShard, Shard
from aios_ray.storage import Directory, Entry, Storage, StorageError

_READERS = 16


def listing(storage: Storage, manifest: Manifest) -> dict[str, Entry]:
    places = [manifest.folder, *{f"shards/{source.recipe.name}" for source in manifest.sources}]
    return {entry.key: entry for folder in places for entry in storage.entries(folder)}


def find_damage(storage: Storage, manifest: Manifest, thorough: bool, also: Sequence[str] = ()) -> list[str]:
    """The keys of the files that cannot be served.

    Unless `thorough`, this costs a listing. It reads `also`, and files written since they were last good.
    """
    stored = listing(storage, manifest)
    expected: dict[str, ShardEntry | Stored] = {
        f"{manifest.folder}/{n}": s for n, s in manifest.files.items()
    }
    expected |= manifest.shards()
    stamps = {key: stamp_of(stored[key]) for key in expected if key in stored}
    doubted = set(expected if thorough else also)
    suspects = [key for key, stamp in stamps.items() if key in doubted or stamp != expected[key].stamp]
    damage = [key for key in [*expected, manifest_key(manifest.key)] if key not in stored]
    # Only builders read the bundle, and one that is missing is made anew.
    bundle = keys.bundle_key(manifest.tokenizer)
    if (
        (thorough or bundle in also)
        and (data := storage.find(bundle)) is not None
        and not checksums.is_intact(data)
    ):
        damage.append(bundle)
    if not suspects:
        return damage

    # The manifest never changes, so this machine remembers the stamps of a repaired or copied dataset.
    memory, name = Directory(folders.scratch("checked")), keys.digest([storage.uri, manifest.key])
    good: dict[str, int] = {}
    with suppress(msgspec.DecodeError):
        good = msgspec.json.decode(memory.find(name) or b"{}", type=dict[str, int])
    unread = [key for key in suspects if key in doubted or good.get(key) != stamps[key]]
    if unread:
        damage += _unsound(
            storage, {key: expected[key] for key in unread}, [stored[key].size for key in unread]
        )
        unsound = set(damage)
        with suppress(StorageError):
            memory.put(
                name, msgspec.json.encode({key: stamps[key] for key in suspects if key not in unsound})
            )
    return damage


def _unsound(storage: Storage, expected: dict[str, ShardEntry | Stored], sizes: list[int]) -> list[str]:
    def is_sound(key: str) -> bool:
        data, entry = storage.find(key), expected[key]
        if isinstance(entry, Stored):
            return data is not None and checksums.checksum(data) == entry.checksum
        try:
            Shard.decoded(data, storage.url(key), entry.name, entry.digest, tokens=False)
        except DamagedShard:
            return False
        return True

    unsound: list[str] = []
    with (
        ThreadPoolExecutor(_READERS) as readers,
        console.progress("Checking", sum(sizes), "byte") as progress,
    ):
        try:
            for key, size, sound in zip(expected, sizes, readers.map(is_sound, expected), strict=True):
                unsound += [] if sound else [key]
                progress.advance(size)
        finally:
            readers.shutdown(cancel_futures=True)
    return unsound


def mark_used(storage: Storage, manifest: Manifest) -> bool:
    """For `gc`, which reads the file's time. False for a reader without the right to write."""
    with suppress(StorageError):
        storage.put(f"{manifest.folder}/{LAST_USED}", f"{time.time():.0f}\n".encode())
        return True
    return False
