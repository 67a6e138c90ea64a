"""The process group of workers that torchrun has started."""

import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from ipaddress import ip_address
from typing import TypeVar

import torch
import torch.distributed as dist

from aios_ray.errors import AiosError
from aios_ray.training.group import Group, device_for, join, keep_on

T = TypeVar("T")

_PATIENT = timedelta(days=7)


@contextmanager
def under_torchrun(kind: str, seconds: float) -> Iterator[tuple[Group, Callable[[T], T]]]:
    """The group, and a function that gives all the first worker's value, however long that one takes."""
    device = device_for(kind, int(os.environ["LOCAL_RANK"]))
    shared, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))
    # torchrun's store outlives a restart, and still holds the addresses of the workers that are gone.
    store = dist.PrefixStore(_ask_name(shared) if rank else _give_name(shared, size - 1, seconds), shared)
    on_one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    keep_on("127.0.0.1" if on_one_node else _reachable_address(store, rank, size), "GLOO")
    group = join(device, seconds, store, rank, size)
    patient = dist.new_group(backend="gloo", timeout=_PATIENT)

    def from_first(value: T) -> T:
        values = [value]
        dist.broadcast_object_list(values, src=0, group=patient, device=torch.device("cpu"))
        return values[0]

    yield group, from_first
    dist.destroy_process_group()


def _give_name(store: dist.Store, others: int, seconds: float) -> str:
    """A new name for this life of the workers. torchrun's count of restarts differs from node to node."""
    name, answered, deadline = secrets.token_hex(8), 0, time.monotonic() + seconds
    while (told := store.add(f"aios/told/{name}", 0)) < others:
        if time.monotonic() > deadline:
            raise AiosError(
                f"Only {told + 1} of torchrun's {others + 1} workers came within train.hang_timeout_minutes. "
                "See the output of the other nodes."
            )
        asked = store.add("aios/asked", 0)
        for question in range(answered, asked):
            store.set(f"aios/answer/{question + 1}", name)
        answered = asked
        time.sleep(0.02)
    return name


def _ask_name(store: dist.Store) -> str:
    """Each question has a new number, so no answer from an earlier life fits it."""
    name = store.get(f"aios/answer/{store.add('aios/asked', 1)}").decode()
    store.add(f"aios/told/{name}", 1)
    return name


def _reachable_address(store: dist.Store, rank: int, size: int) -> str:
    """This node's address on the way to the first node, which learns its own from the others.

    That is because a host's own name often resolves to a loopback address.
    """
    family, kind, _, _, first = socket.getaddrinfo(
        os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], type=socket.SOCK_DGRAM
    )[0]
    with socket.socket(family, kind) as way:
        way.connect(first)  # This sends nothing.
        own: str = way.getsockname()[0]
    store.set(f"first/{rank}", str(first[0]))
    seen = map(bytes.decode, store.multi_get([f"first/{other}" for other in range(size)]))
    return next((address for address in (own, *seen) if not ip_address(address).is_loopback), own)
