"""The workers of one attempt, as a process group."""

import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar, cast

import psutil
import torch
import torch.distributed as dist

from aios_ray.errors import AiosError

T = TypeVar("T")


@dataclass(frozen=True)
class DistributedContext:
    rank: int
    size: int
    device: torch.device
    background: dist.ProcessGroup
    """For the checkpoint thread: two threads must never share a group."""

    def table(self, values: Sequence[float] | torch.Tensor) -> torch.Tensor:
        """Every worker's `values`, one row each, on the CPU. Adding the rows gives all the same bits."""
        own = torch.as_tensor(values, dtype=torch.float64, device=self.device)
        rows = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(rows, own)
        return torch.stack(rows).cpu()

    def any(self, true_here: bool) -> bool:
        return bool(self.table([true_here]).any())

    def gathered(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values

    def read_by_first(self, read: Callable[[], T]) -> T:
        """Call `read` on the first worker alone, and return its result on all."""
        return cast(T, self.gathered(read() if self.rank == 0 else None)[0])


def use_threads(count: int) -> None:
    torch.set_num_threads(count)


def device_for(kind: str, index: int) -> torch.device:
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise AiosError(
            f"torch {torch.__version__} finds no usable GPU on {socket.gethostname()}. "
            "Install a CUDA build of torch and a driver for it, or set train.device=cpu."
        )
    torch.cuda.set_device(index)
    # cuDNN's attention takes tenths of a second to plan for each new shape, and rows have every length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda", index)


def rendezvous(
    rank: int,
    size: int,
    address: str,
    from_first: Callable[[tuple[str, int]], tuple[str, int]],
    seconds: float,
) -> dist.Store:
    """The store where workers find each other. It and gloo listen only on this node's `address`.

    Left alone, the store listens everywhere, and gloo wherever the host's name happens to resolve.
    """
    keep_on(address, "GLOO")
    timeout = timedelta(seconds=seconds)
    if rank > 0:
        return dist.TCPStore(*from_first((address, 0)), size, timeout=timeout)
    listener = socket.create_server(
        (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
    )
    host, port = from_first((address, listener.getsockname()[1]))
    return dist.TCPStore(host, port, size, True, timeout, master_listen_fd=listener.detach())


def local_rendezvous(folder: str, size: int, seconds: float) -> dist.Store:
    """The same for workers of one machine, which share the empty `folder`."""
    keep_on("127.0.0.1", "GLOO", "NCCL")
    store = dist.FileStore(f"{folder}/store", size)
    store.set_timeout(timedelta(seconds=seconds))
    return store


def keep_on(address: str, *backends: str) -> None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(found.address == address for found in addresses):
            for backend in backends:
                os.environ.setdefault(f"{backend}_SOCKET_IFNAME", name)


def join(device: torch.device, seconds: float, store: dist.Store, rank: int, size: int) -> DistributedContext:
    """A collective that takes over `seconds` fails."""
    timeout, on_gpu = timedelta(seconds=seconds), device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        timeout=timeout,
        store=store,
        rank=rank,
        world_size=size,
        device_id=device if on_gpu else None,
    )
    return DistributedContext(rank, size, device, dist.new_group(backend="gloo", timeout=timeout))
