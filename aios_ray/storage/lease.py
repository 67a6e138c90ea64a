"""One holder at a time, on any storage, whatever the clocks say.

A lease is a folder of numbered files, and the highest number holds it. The holder keeps rewriting its
file. Whoever sees that file stand still for `PATIENCE_SECONDS`, by their own clock, puts the next number
if absent. So nothing compares two clocks, and nothing needs a conditional update.
"""

import itertools
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import psutil

from aios_ray.errors import refuse_newer
from aios_ray.storage.base import Entry, Storage, StorageError

FORMAT = 1
BEAT_SECONDS = 2.0
PATIENCE_SECONDS = 30.0
ABANDONED_SECONDS = 600.0
_POLL_SECONDS = 0.5


class Holder(NamedTuple):
    host: str
    pid: int
    status: dict[str, Any]
    """What the holder says of its work."""
    seen_alive: bool
    """Whether its file has changed since we began to watch."""


class Ticket(NamedTuple):
    """Names one holding of a lease. Other processes can check it."""

    folder: str
    number: int
    owner: str

    @property
    def key(self) -> str:
        return f"{self.folder}/{self.number}.json"

    def holds(self, storage: Storage) -> bool:
        """False once the lease is returned or taken over, and in a storage that is not the holder's."""
        if _parsed(storage.find(self.key)).get("owner") != self.owner:
            return False
        return max(_numbers(storage, self.folder), default=-1) == self.number


class Lease:
    """Held from `acquire` to the end of the `with` block. Waiters see what the holder puts in `status`."""

    def __init__(self, storage: Storage, folder: str, status: dict[str, Any] | None = None) -> None:
        self.status = status or {}
        self.ticket = Ticket(folder, 0, uuid.uuid4().hex)
        self.lost = threading.Event()
        """Set when another process took over, because this one was silent for too long."""
        self._storage = storage
        self._beats = itertools.count()
        self._returned = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="lease", daemon=True)

    def acquire(self, keep_waiting: Callable[[Holder], bool] = lambda holder: True) -> bool:
        """Wait for the lease. `keep_waiting` is asked at each look at another holder, and may give up."""
        folder = self.ticket.folder
        watched, since, seen_alive = None, time.monotonic(), False
        while True:
            numbers = _numbers(self._storage, folder)
            top = max(numbers, default=-1)
            content = self._storage.find(f"{folder}/{top}.json") if numbers else None
            if content != watched:
                watched, since, seen_alive = content, time.monotonic(), watched is not None
            other = _parsed(content)
            if not numbers or _has_ended(other) or time.monotonic() - since > PATIENCE_SECONDS:
                self.ticket = self.ticket._replace(number=top + 1)
                if self._storage.create(self.ticket.key, self._content()):
                    self._heart.start()
                    self._storage.delete(f"{folder}/{number}.json" for number in numbers)
                    return True
            elif other and not keep_waiting(
                Holder(str(other.get("host")), other.get("pid", 0), other.get("status", {}), seen_alive)
            ):
                return False
            time.sleep(_POLL_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        if self._heart.ident is None:
            return
        self._returned.set()
        self._heart.join()
        with suppress(StorageError):  # A lease that stays behind expires by itself.
            if self.ticket.holds(self._storage):
                self._storage.delete([self.ticket.key])

    def _beat(self) -> None:
        while not self._returned.wait(BEAT_SECONDS):
            with suppress(StorageError):  # The work itself reports a storage that stays broken.
                if not self.ticket.holds(self._storage):
                    self.lost.set()
                    return
                self._storage.put(self.ticket.key, self._content())

    def _content(self) -> bytes:
        return json.dumps(
            {
                "format": FORMAT,
                "owner": self.ticket.owner,
                "beat": next(self._beats),
                "host": socket.gethostname(),
                "pid": os.getpid(),
                "process_table": _process_table(),
                "status": self.status,
            }
        ).encode()


def is_abandoned(storage: Storage, entry: Entry, now: float) -> bool:
    """Of a lease file, without waiting. `now` is by the storage's clock. In doubt, it is still held."""
    return now - entry.modified > ABANDONED_SECONDS or _has_ended(_parsed(storage.find(entry.key)))


def _numbers(storage: Storage, folder: str) -> list[int]:
    names = (entry.key.removeprefix(f"{folder}/").removesuffix(".json") for entry in storage.entries(folder))
    return [int(name) for name in names if name.isdecimal()]


def _parsed(content: bytes | None) -> dict[str, Any]:
    """A damaged file reads as empty, and expires like any other that stands still."""
    try:
        fields = json.loads(content or b"")
        version = int(fields["format"])
    except (ValueError, TypeError, KeyError):
        return {}
    refuse_newer("A lease", version, FORMAT)
    return fields


def _process_table() -> str | None:
    """The same in two processes only if each can see the other's id. None where that cannot be told."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    return None


def _has_ended(holder: dict[str, Any]) -> bool:
    """A holder on this very machine need not be waited for once its process is gone."""
    table = _process_table()
    if table is None or holder.get("process_table") != table:
        return False
    try:
        return bool(psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)
