"""Leases on cache work. They save duplicate work and hold off `gc`; correctness does not rest on them."""

import re
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from aios_ray import console
from aios_ray.cache.format import keys
from aios_ray.errors import AiosError
from aios_ray.storage import Entry, Storage, StorageError
from aios_ray.storage.lease import Holder, Lease, is_abandoned

LEASES = "leases"
GC = "gc"

_LEASE_FILE = re.compile(rf"{LEASES}/({keys.NAME})/(\d+|needs-{keys.NAME})\.json")
_NOTE_SECONDS = 5.0


class Needs(msgspec.Struct, frozen=True):
    """What a running build will name in its manifest."""

    dataset: str
    tokenizer: str
    pieces: list[str]
    """The name of each one's first shard."""


@contextmanager
def holding(storage: Storage, name: str, status: dict[str, Any] | None = None) -> Iterator[Lease]:
    """Hold the lease `name`. While another process has it, show what that one says of its progress."""
    next_note = 0.0

    def wait(holder: Holder) -> bool:
        nonlocal next_note
        if time.monotonic() >= next_note:
            next_note = time.monotonic() + _NOTE_SECONDS
            console.note(f"Waiting for process {holder.pid} on {holder.host}: {holder.status.get('doing')}")
        return True

    with Lease(storage, f"{LEASES}/{name}", status) as lease:
        lease.acquire(wait)
        yield lease


@contextmanager
def building(
    storage: Storage, dataset: str, tokenizer: str, pieces: Iterable[str], status: dict[str, Any]
) -> Iterator[str]:
    """Be the one builder of `dataset`, safe from `gc`. Gives the key of a file that this process just wrote.

    A builder says what it needs and then looks for a running `gc`; `gc` takes its lease and then reads
    all needs. Whichever is second sees the other.
    """
    with holding(storage, dataset, status):
        key = f"{LEASES}/{dataset}/needs-{uuid.uuid4().hex}.json"
        storage.put(key, msgspec.json.encode(Needs(dataset, tokenizer, list(pieces))))
        try:
            wait_for_gc(storage)
            yield key
        finally:
            with suppress(StorageError):
                storage.delete([key])


def wait_for_gc(storage: Storage) -> None:
    """A `gc` that is running decided what to remove before the caller said what it needs."""
    if any(storage.entries(f"{LEASES}/{GC}")):
        with holding(storage, GC, {"doing": "starting"}):
            pass


def running_builds(storage: Storage, now: float) -> tuple[list[Needs], list[Entry]]:
    """What the live builders need, and the files that dead ones left."""
    files = [
        (match, entry) for entry in storage.entries(LEASES) if (match := _LEASE_FILE.fullmatch(entry.key))
    ]
    live = {
        match[1] for match, entry in files if match[2].isdecimal() and not is_abandoned(storage, entry, now)
    }
    needs = []
    for match, entry in files:
        if match[1] in live and not match[2].isdecimal() and (data := storage.find(entry.key)):
            try:
                needs.append(msgspec.json.decode(data, type=Needs))
            except msgspec.DecodeError:
                raise AiosError(
                    f"{storage.url(entry.key)} does not say what its build needs. Try again when that ends."
                ) from None
    return needs, [entry for match, entry in files if match[1] not in live]
