"""The manifest: written last and only if absent, it is what makes a dataset exist."""

import re
import zlib
from typing import Annotated, Any

import msgspec

from aios_ray.cache.format import checksums, keys
from aios_ray.cache.mixing.selection import SELECTION_VERSION, LengthRule
from aios_ray.errors import AiosError, UsageError, refuse_newer
from aios_ray.storage import Entry, Storage
from aios_ray.tokenization.tokenizer.bundle import Facts

MANIFEST_FORMAT = 1

MANIFEST = "manifest.json"
STATISTICS = "dataset_statistics.json"
HELD_OUT = "held_out.bin"
LAST_USED = "last_used"
TOKENIZER = "tokenizer"

# Names become keys in the storage, so only these forms are read.
Name = Annotated[str, msgspec.Meta(pattern=rf"\A{keys.NAME}\Z")]
ShardName = Annotated[str, msgspec.Meta(pattern=rf"\A{keys.NAME}(-[0-9]+)?\Z")]
FileName = Annotated[str, msgspec.Meta(pattern=rf"\A({TOKENIZER}/)?\w[\w.-]*\Z")]


class DamagedManifest(AiosError):
    pass


class Count(msgspec.Struct, frozen=True, array_like=True, gc=False):
    rows: int = 0
    tokens: int = 0


class ShardEntry(msgspec.Struct, omit_defaults=True, gc=False):
    name: ShardName
    digest: Name
    parts: list[tuple[int, int]]
    """For each part of its piece: the file's position in `files`, and how many of its lines come before."""
    whole: Count
    """What it gives to each whole pass over the source."""
    drawn: Count = Count()
    """What it gives to the partial pass that follows them."""
    held_out: Count = Count()
    samples: int | None = None
    """How many of its samples count, if `limit` ends in it."""
    size: int = 0
    stamp: int = 0
    """Of the stored file when it was last known to be good. A hit reads only files whose stamp differs."""


class FileEntry(msgspec.Struct, frozen=True, gc=False):
    name: str
    identity: str
    unit: str


class SourceEntry(msgspec.Struct):
    settings: dict[str, Any]
    """As the job that built the dataset gave them, so that its shards can be made again."""
    recipe: keys.Recipe
    files: list[FileEntry]
    shards: list[ShardEntry]
    passes: int


class Stored(msgspec.Struct, frozen=True):
    checksum: Name
    stamp: int


class Manifest(msgspec.Struct):
    format: int
    selection_version: int
    key: Name
    seed: int
    rule: LengthRule
    tokenizer: Name
    facts: Facts
    statistics: dict[str, Any]
    sources: list[SourceEntry]
    files: dict[FileName, Stored]
    """What lies beside the manifest."""
    seal: str = checksums.PLACEHOLDER

    @property
    def folder(self) -> str:
        return keys.dataset_folder(self.key)

    def shards(self) -> dict[str, ShardEntry]:
        """By key in the storage."""
        shards = {}
        for source in self.sources:
            recipe_name = source.recipe.name
            shards.update({keys.shard_key(recipe_name, shard.name): shard for shard in source.shards})
        return shards

    def encoded(self) -> bytes:
        return checksums.fill_in(
            msgspec.json.encode(msgspec.structs.replace(self, seal=checksums.PLACEHOLDER))
        )


class _Versions(msgspec.Struct):
    format: int
    selection_version: int = 0


def stamp_of(entry: Entry) -> int:
    return zlib.crc32(f"{entry.size} {entry.etag}".encode())


def manifest_key(key: str) -> str:
    return f"{keys.dataset_folder(key)}/{MANIFEST}"


def load_manifest(storage: Storage, key: str) -> Manifest | None:
    data = storage.find(manifest_key(key))
    if data is None:
        return None
    url = storage.url(manifest_key(key))
    try:
        versions = msgspec.json.decode(data, type=_Versions)
        refuse_newer(f"The manifest {url}", versions.format, MANIFEST_FORMAT)
        refuse_newer(f"The selection rule of {url}", versions.selection_version, SELECTION_VERSION)
        if checksums.is_intact(data) and (manifest := msgspec.json.decode(data, type=Manifest)).key == key:
            return manifest
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        pass
    raise DamagedManifest(
        f"The manifest {url} is damaged. Run `aios prepare` on a job that names its sources, which makes it "
        f"again from the stored shards, or remove it with `aios cache rm {key}`."
    )


def dataset_keys(storage: Storage) -> list[str]:
    """The folders of datasets, finished or not."""
    return [name for name in storage.folders("datasets") if re.fullmatch(keys.NAME, name)]


def full_key(storage: Storage, start: str) -> str:
    """The one key that begins with `start`."""
    if re.fullmatch(keys.NAME, start):
        return start
    found = [key for key in dataset_keys(storage) if start and key.startswith(start)]
    if len(found) > 1:
        raise UsageError(f"{start} is the start of several keys: {', '.join(found[:5])}. Give more of it.")
    if not found:
        raise no_dataset(storage, start)
    return found[0]


def require_manifest(storage: Storage, start: str) -> Manifest:
    manifest = load_manifest(storage, full_key(storage, start))
    if manifest is None:
        raise no_dataset(storage, start)
    return manifest


def no_dataset(storage: Storage, key: str) -> AiosError:
    return AiosError(f"There is no dataset {key} in {storage.uri}. `aios cache ls` lists those that exist.")
