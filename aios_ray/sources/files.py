"""A file of a source, and reads that fail once it no longer has its identity."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import BinaryIO

import xxhash

from aios_ray.errors import AiosError
from aios_ray.sources.memory import Recall, remembering
from aios_ray.storage import Changed, open_storage


class Unseen(AiosError):
    """This node does not have a file or folder that the driver has."""


@dataclass(frozen=True)
class File(ABC):
    name: str
    """The full path or URI."""
    size: int
    identity: str
    """Stands for the bytes, wherever they lie."""
    format: str
    compression: str | None
    awaits_blocks: bool = field(default=False, kw_only=True)
    """In a dry run, it stands in for blocks that are not made yet."""

    @abstractmethod
    def read(self, start: int, end: int) -> bytes:
        """The bytes from `start` up to `end`, which are within the file."""

    def head(self, size: int) -> bytes:
        return self.read(0, min(size, self.size)) if self.size else b""


@dataclass(frozen=True)
class StoredFile(File):
    root: str
    key: str
    etag: str

    def read(self, start: int, end: int) -> bytes:
        return open_storage(self.root).get_range(self.key, start, end, self.etag)


@dataclass(frozen=True)
class LocalFile(File):
    stamp: str

    def read(self, start: int, end: int) -> bytes:
        unseen = (
            "It was moved or removed, or this node cannot see it: on a cluster, sources must be on "
            "storage that all nodes share, such as a shared volume or s3://."
        )
        with _opened(self.name, unseen) as file:
            file.seek(start)
            data = file.read(end - start)
            if _stamp(os.fstat(file.fileno())) == self.stamp:
                return data
            # Another mount or a chmod gives the same bytes another stamp.
            with remembering() as recall:
                stamp, identity = _identify(self.name, file, recall)
            file.seek(start)
            data = file.read(end - start)
            if identity != self.identity or _stamp(os.fstat(file.fileno())) != stamp:
                raise _changed(self.name)
            return data


def local_file(name: str, format: str, compression: str | None, recall: Recall) -> LocalFile:
    with _opened(name, "If it is a link, restore what it points to, or remove it.") as file:
        stamp, identity = _identify(name, file, recall)
    return LocalFile(name, int(stamp.partition(" ")[0]), identity, format, compression, stamp)


def new_digest() -> xxhash.xxh3_128:
    """The digest whose hex form is a local file's identity."""
    return xxhash.xxh3_128()


def _identify(name: str, file: BinaryIO, recall: Recall) -> tuple[str, str]:
    status = os.fstat(file.fileno())
    stamp = _stamp(status)

    def digest() -> str:
        _let_the_clock_tick(status)
        state = new_digest()
        file.seek(0)
        while data := file.read(1 << 20):
            state.update(data)
        if _stamp(os.fstat(file.fileno())) != stamp:
            raise _changed(name)
        return state.hexdigest()

    return stamp, recall(f"digest {name}", stamp, digest)


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def _let_the_clock_tick(status: os.stat_result) -> None:
    """File times are coarse: a second write within the same tick would keep the stamp."""
    tick = 0.02 if status.st_ctime_ns % 1_000_000_000 else 2.0
    age = time.time() - status.st_ctime
    if abs(age) < tick:
        time.sleep(tick - age)


def _changed(name: str) -> Changed:
    return Changed(f"{name} changed while it was being read. Run the command again once it is complete.")


@contextmanager
def _opened(name: str, if_missing: str) -> Iterator[BinaryIO]:
    try:
        with open(name, "rb") as file:  # noqa: PTH123 (a Path per file is slow)
            yield file
    except FileNotFoundError as error:
        raise Unseen(f"Cannot find {name}. {if_missing}") from error
    except OSError as error:
        raise AiosError(
            f"Cannot read {name}: {error.strerror}. Check the file and its permissions."
        ) from error
