"""Leases on cache work. They save duplicate work and hold off `gc`; correctness does not rest on them."""

import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from aios_ray import console
from aios_ray.storage import Storage, StorageError
from aios_ray.storage.lease import Holder, Lease

LEASES = "leases"
GC = "gc"
NEEDS = "needs"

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
        key = f"{LEASES}/{dataset}/{NEEDS}-{uuid.uuid4().hex}.json"
        storage.put(key, msgspec.json.encode(Needs(dataset, tokenizer, list(pieces))))
        try:
            if any(storage.entries(f"{LEASES}/{GC}")):
                with holding(storage, GC, {"doing": "starting"}):
                    pass
            yield key
        finally:
            with suppress(StorageError):
                storage.delete([key])
