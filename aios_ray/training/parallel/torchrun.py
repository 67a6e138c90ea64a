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

import psutil
import torch
import torch.distributed as dist

from aios_ray.training.parallel.context import (
    DistributedContext,
    bind_to_interface,
    init_distributed,
    select_device,
)

T = TypeVar("T")

_LONG_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class TorchrunGroup:
    dist_context: DistributedContext
    restarted_since: float | None
    """When torchrun itself began, if it has started this command before."""
    _long_timeout_group: dist.ProcessGroup

    def broadcast(self, value: T) -> T:
        """Return the value of rank 0, however long that rank takes to give it."""
        values = [value]
        dist.broadcast_object_list(values, src=0, group=self._long_timeout_group, device=torch.device("cpu"))
        return values[0]


@contextmanager
def under_torchrun(device_type: str, timeout_seconds: float) -> Iterator[TorchrunGroup]:
    device = select_device(device_type, int(os.environ["LOCAL_RANK"]))
    # One node restarts at once, and the others only when their collectives have timed out.
    timeout = timedelta(seconds=2 * timeout_seconds)
    torchrun_store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    # The parent is torchrun's agent. The store remembers the first, in case its node is replaced.
    agent_began = psutil.Process(os.getppid() or None).create_time()
    began = float(torchrun_store.compare_set("aios/began", "", str(agent_began)))
    restart_number = _asking_for_restart_number if rank else _serving_restart_number
    with restart_number(torchrun_store) as start:
        # torchrun's store outlives a restart, and still holds the addresses of the workers that are gone.
        store = dist.PrefixStore(f"aios/start/{start}", torchrun_store)
        on_one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(world_size)
        bind_to_interface("127.0.0.1" if on_one_node else _reachable_address(store, rank, world_size), "GLOO")
        dist_context = init_distributed(device, timeout_seconds, store, rank, world_size)
    restarted = start > 1 or os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    long_timeout_group = dist.new_group(backend="gloo", timeout=_LONG_TIMEOUT)
    yield TorchrunGroup(dist_context, began if restarted else None, long_timeout_group)
    dist.destroy_process_group()


@contextmanager
def _serving_restart_number(torchrun_store: dist.Store) -> Iterator[int]:
    """Count this start of the workers, and tell the other ranks. torchrun's count differs between nodes."""
    start, ended = torchrun_store.add("aios/starts", 1), threading.Event()
    # A connection of its own, since torchrun's is busy while the group waits for its members.
    store = torchrun_store.clone()  # type: ignore[attr-defined]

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


def _reachable_address(store: dist.Store, rank: int, world_size: int) -> str:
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
    seen = map(bytes.decode, store.multi_get([f"first/{other}" for other in range(world_size)]))
    return next((address for address in (own, *seen) if not ip_address(address).is_loopback), own)
