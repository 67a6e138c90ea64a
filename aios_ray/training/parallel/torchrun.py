"""The process group of workers that torchrun has started."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from ipaddress import ip_address
from typing import TypeVar

import torch
import torch.distributed as dist

from aios_ray.training.parallel.context import DistributedContext, device_for, join, keep_on

T = TypeVar("T")

_PATIENT = timedelta(days=7)


@dataclass(frozen=True)
class TorchrunGroup:
    context: DistributedContext
    restarted: bool
    """Whether torchrun has started this command before."""
    _patient: dist.ProcessGroup

    def broadcast(self, value: T) -> T:
        """Return the value of rank 0, however long that worker takes to give it."""
        values = [value]
        dist.broadcast_object_list(values, src=0, group=self._patient, device=torch.device("cpu"))
        return values[0]


@contextmanager
def under_torchrun(kind: str, seconds: float) -> Iterator[TorchrunGroup]:
    device = device_for(kind, int(os.environ["LOCAL_RANK"]))
    # One node restarts at once, and the others only when their collectives have timed out.
    shared, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=2 * seconds)))
    with _asking_for_restart_number(shared) if rank else _serving_restart_number(shared) as start:
        # torchrun's store outlives a restart, and still holds the addresses of the workers that are gone.
        store = dist.PrefixStore(f"aios/start/{start}", shared)
        on_one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
        keep_on("127.0.0.1" if on_one_node else _reachable_address(store, rank, size), "GLOO")
        context = join(device, seconds, store, rank, size)
    restarted = start > 1 or os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    yield TorchrunGroup(context, restarted, dist.new_group(backend="gloo", timeout=_PATIENT))
    dist.destroy_process_group()


@contextmanager
def _serving_restart_number(shared: dist.Store) -> Iterator[int]:
    """Count this start of the workers, and tell the other ranks. torchrun's count differs between nodes."""
    start, ended = shared.add("aios/starts", 1), threading.Event()
    # A connection of its own, since the shared one is busy while the group waits for its members.
    store = shared.clone()  # type: ignore[attr-defined]

    def answer() -> None:
        answered = 0
        while not ended.wait(0.02):
            asked = store.add("aios/asked", 0)
            for question in range(answered, asked):
                store.set(f"aios/answer/{question + 1}", str(start))
            answered = asked

    thread = threading.Thread(target=answer, name="answers")
    thread.start()
    try:
        yield start
    finally:
        ended.set()
        thread.join()


@contextmanager
def _asking_for_restart_number(store: dist.Store) -> Iterator[int]:
    """Ask rank 0 which start this is. Each question has a new number, so no earlier answer fits it."""
    yield int(store.get(f"aios/answer/{store.add('aios/asked', 1)}"))


def _reachable_address(store: dist.Store, rank: int, size: int) -> str:
    """Return this node's address on the way to the first node, which learns its own from the others.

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
