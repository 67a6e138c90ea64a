"""Which rows of a tensor a rank holds, and which other ranks hold the same."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard

from aios_ray.training.parallel.context import DistributedContext
from aios_ray.training.parallel.mesh import local_tensor

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Replicas:
    """The ranks that hold the same rows as this one."""

    index: int
    """This rank's index among the replicas."""
    count: int
    process_group: dist.ProcessGroup | None
    """The replicas' process group. None is torch's name for all ranks, and is unused if `count` is 1."""


@dataclass(frozen=True)
class LocalShard:
    """The rows of a tensor that this rank holds.

    Of 10 rows on a mesh of 2 replicas by 2 shards, the ranks at (0, 1) and (1, 1) both hold rows 5 to 9.
    The first of them saves rows 5 to 7, and the second rows 8 and 9.
    """

    tensor: torch.Tensor
    rows: range
    replicas: Replicas

    @property
    def rows_to_save(self) -> range:
        return _chunk(self.rows, self.replicas.index, self.replicas.count)

    def data(self) -> torch.Tensor:
        """Return the held rows, sharing their memory. FSDP may move that, so the result is not to be kept."""
        return torch.atleast_1d(local_tensor(self.tensor))

    def view(self, start: int, stop: int) -> torch.Tensor:
        """Return some of the held rows, by their numbers in the whole tensor."""
        return self.data()[start - self.rows.start : stop - self.rows.start]


def local_shard(name: str, tensor: torch.Tensor, dist_context: DistributedContext) -> LocalShard:
    """Find this rank's part of a tensor from its mesh and placements. A plain one is whole everywhere."""
    rows = range(tensor.shape[0] if tensor.ndim else 1)
    if not isinstance(tensor, DTensor):
        return LocalShard(tensor, rows, Replicas(dist_context.rank, dist_context.world_size, None))
    mesh, coordinate = tensor.device_mesh, tensor.device_mesh.get_coordinate()
    by_rows = tuple(tensor.placements) in [(Shard(0),), (Replicate(), Shard(0))]
    if not by_rows or mesh.size() != dist_context.world_size or coordinate is None:
        raise ValueError(
            f"{name} is placed as {tensor.placements} on {mesh.size()} of {dist_context.world_size} ranks, "
            "and a checkpoint needs (Shard(0),) or (Replicate(), Shard(0)) on all of them"
        )
    replicas = Replicas(0, 1, None)
    if mesh.ndim == 2 and mesh.size(0) > 1:
        replicas = Replicas(coordinate[0], mesh.size(0), mesh.get_group(0))
    shard = LocalShard(tensor, _chunk(rows, coordinate[-1], mesh.size(mesh.ndim - 1)), replicas)
    if len(shard.data()) != len(shard.rows):
        raise ValueError(f"{name} has {len(shard.data())} rows here, and Shard(0) means {len(shard.rows)}")
    return shard


def _chunk(rows: range, index: int, count: int) -> range:
    """Cut rows as `torch.chunk` does, which is what `Shard` means. The last parts may be short or empty."""
    each = -(-len(rows) // count)
    return rows[index * each : (index + 1) * each]
