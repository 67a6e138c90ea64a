"""Leases on cache work. They save duplicate work and hold off `gc`; correctness does not rest on them.

A build reuses shards that no manifest names yet, and to `gc` those look like garbage. So each side writes
first and reads second:

    builder: write a needs file   then  look for gc's lease, and wait until it is free
    gc:      take gc's lease      then  read all needs files, and spare what they name

Whichever writes second sees the other. If the builder was first, `gc` spares its shards. If `gc` was first,
the builder starts when it has ended, and tokenizes again whatever it removed. A hit likewise writes the
dataset's `last_used` file and waits for `gc`, and only then checks that its files are there.
"""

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


class BuildNeeds(msgspec.Struct, frozen=True):
    """The content of a needs file: what a running build will name in its manifest."""

    dataset: str
    tokenizer: str
    pieces: list[str]
    """The name of each piece's first shard."""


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
    """Hold the dataset's lease, and protect the files that it needs from `gc`.

    Yield the key of the needs file, which also serves as the workers' sentinel.
    """
    with holding(storage, dataset, status):
        key = f"{LEASES}/{dataset}/needs-{uuid.uuid4().hex}.json"
        storage.put(key, msgspec.json.encode(BuildNeeds(dataset, tokenizer, list(pieces))))
        try:
            wait_for_gc(storage)
            yield key
        finally:
            with suppress(StorageError):
                storage.delete([key])


def wait_for_gc(storage: Storage) -> None:
    """Wait until no `gc` is running, since one may have decided what to remove before the caller wrote."""
    if any(storage.entries(f"{LEASES}/{GC}")):
        with holding(storage, GC, {"doing": "starting"}):
            pass


def running_builds(storage: Storage, now: float) -> tuple[list[BuildNeeds], list[Entry]]:
    """Return what the live builders need, and the lease files that dead ones left."""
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
                needs.append(msgspec.json.decode(data, type=BuildNeeds))
            except msgspec.DecodeError:
                raise AiosError(
                    f"{storage.url(entry.key)} does not say what its build needs. Try again when that ends."
                ) from None
    return needs, [entry for match, entry in files if match[1] not in live]
