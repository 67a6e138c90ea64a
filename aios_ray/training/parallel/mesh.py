"""How the workers divide a model and its data."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from aios_ray.job import TrainSettings
from aios_ray.training.parallel.context import DistributedContext


@dataclass(frozen=True)
class Mesh:
    """The workers as a grid of `replicas` x `shards` x `context`, in the order of their ranks.

    A replica holds the whole model, divided among its workers. Workers that differ only in the last dimension
    get the same rows.
    """

    group: DistributedContext
    timeout: timedelta
    replicas: int
    shards: int
    context: int = 1

    @classmethod
    def of(cls, group: DistributedContext, train: TrainSettings) -> "Mesh":
        """`ddp` is a mesh whose shards are whole models."""
        shards = group.size if train.strategy == "fsdp" else 1
        return cls(group, timedelta(minutes=train.hang_timeout_minutes), group.size // shards, shards)

    @property
    def data_size(self) -> int:
        """The number of shares that a batch is divided into."""
        return self.replicas * self.shards

    @property
    def data_rank(self) -> int:
        return self.group.rank // self.context

    @property
    def weight_shards(self) -> int:
        """The number of slices that each weight is divided into."""
        return self.shards * self.context

    @cached_property
    def for_weights(self) -> DeviceMesh:
        """The mesh as FSDP takes it. All workers must ask together."""
        kind = self.group.device.type
        ranks = torch.arange(self.group.size, dtype=torch.int).view(self.replicas, -1)
        if self.replicas == 1:
            return DeviceMesh.from_group(self._own_line(ranks), kind, mesh_dim_names=("shard",))
        groups = [self._own_line(ranks.T), self._own_line(ranks)]
        return DeviceMesh.from_group(groups, kind, ranks, mesh_dim_names=("replica", "shard"))

    def _own_line(self, lines: torch.Tensor) -> dist.ProcessGroup:
        """Return the group of the line that this worker is in. torch's own would not have our timeout."""
        if len(lines) == 1:
            assert dist.group.WORLD
            return dist.group.WORLD
        if len(lines) == self.group.size:  # Nothing is ever sent in a group of one.
            return dist.new_group([self.group.rank], backend="gloo", use_local_synchronization=True)
        return dist.new_subgroups_by_enumeration(lines.tolist(), self.timeout)[0]


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Return all of a tensor that may be sharded. All workers must ask together."""
    if isinstance(tensor, DTensor) and tensor.device_mesh.shape[-1] > 1:
        return tensor.full_tensor()
    return local(tensor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return what this worker holds of `tensor`, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
