"""A lease: a lock with one holder at a time, on any storage, that needs no synchronized clocks.

A lease is a folder of numbered files, and the highest number holds it. The holder keeps rewriting its file as
a heartbeat. Whoever sees that file unchanged for `EXPIRY_SECONDS`, by their own clock, puts the next number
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
HEARTBEAT_SECONDS = 2.0
EXPIRY_SECONDS = 30.0
ABANDONED_SECONDS = 600.0
_POLL_SECONDS = 0.5


class Holder(NamedTuple):
    """What a waiting process knows of the one that holds the lease."""

    host: str
    pid: int
    status: dict[str, Any]
    """The progress that the holder reports."""
    seen_alive: bool
    """Whether the holder has sent a heartbeat since the wait began."""


class Ticket(NamedTuple):
    """Identifies one acquisition of a lease, so that other processes can check that it still holds."""

    folder: str
    number: int
    owner: str

    @property
    def key(self) -> str:
        return f"{self.folder}/{self.number}.json"

    def holds(self, storage: Storage) -> bool:
        """Tell whether the lease is still held under this ticket. In another storage it is not."""
        if _parse(storage.find(self.key)).get("owner") != self.owner:
            return False
        return max(_numbers(storage, self.folder), default=-1) == self.number


class Lease:
    """A lease, held from `acquire` to the end of the `with` block. Waiters see the holder's `status`."""

    def __init__(self, storage: Storage, folder: str, status: dict[str, Any] | None = None) -> None:
        self.status = status or {}
        self.ticket = Ticket(folder, 0, uuid.uuid4().hex)
        self.lost = threading.Event()
        """Set when another process took over, because this one was silent for too long."""
        self._storage = storage
        self._heartbeats = itertools.count()
        self._released = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeats, name="lease", daemon=True)

    def acquire(self, keep_waiting: Callable[[Holder], bool] = lambda holder: True) -> bool:
        """Wait for the lease, and take it. Give up, with False, once `keep_waiting(holder)` is false."""
        folder = self.ticket.folder
        watched, since, seen_alive = None, time.monotonic(), False
        while True:
            numbers = _numbers(self._storage, folder)
            top = max(numbers, default=-1)
            content = self._storage.find(f"{folder}/{top}.json") if numbers else None
            if content != watched:
                watched, since, seen_alive = content, time.monotonic(), watched is not None
            other = _parse(content)
            if not numbers or _has_exited(other) or time.monotonic() - since > EXPIRY_SECONDS:
                self.ticket = self.ticket._replace(number=top + 1)
                if self._storage.create(self.ticket.key, self._content()):
                    self._heartbeat_thread.start()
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
        if self._heartbeat_thread.ident is None:
            return
        self._released.set()
        self._heartbeat_thread.join()
        with suppress(StorageError):  # A lease that stays behind expires by itself.
            if self.ticket.holds(self._storage):
                self._storage.delete([self.ticket.key])

    def _send_heartbeats(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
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
                "beat": next(self._heartbeats),
                "host": socket.gethostname(),
                "pid": os.getpid(),
                "process_table": _process_table(),
                "status": self.status,
            }
        ).encode()


def is_abandoned(storage: Storage, entry: Entry, now: float) -> bool:
    """Tell, without waiting, whether a lease file's holder is surely gone. `now` is the storage's time."""
    return now - entry.modified > ABANDONED_SECONDS or _has_exited(_parse(storage.find(entry.key)))


def _numbers(storage: Storage, folder: str) -> list[int]:
    names = (entry.key.removeprefix(f"{folder}/").removesuffix(".json") for entry in storage.entries(folder))
    return [int(name) for name in names if name.isdecimal()]


def _parse(content: bytes | None) -> dict[str, Any]:
    """Parse a lease file. A damaged one reads as empty, and expires like any other without a heartbeat."""
    try:
        fields = json.loads(content or b"")
        version = int(fields["format"])
    except (ValueError, TypeError, KeyError):
        return {}
    refuse_newer("A lease", version, FORMAT)
    return fields


def _process_table() -> str | None:
    """Return an id that two processes share only if they see each other's pids, or None if unknown."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    return None


def _has_exited(holder: dict[str, Any]) -> bool:
    """Tell whether the holder was a process on this machine that has exited, and so needs no waiting for."""
    table = _process_table()
    if table is None or holder.get("process_table") != table:
        return False
    try:
        return bool(psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)
