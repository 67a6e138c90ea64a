"""Placing, compiling and sharding a model. Both strategies are FSDP2: `ddp` has shards of one."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from aios_ray.job import TrainSettings
from aios_ray.runs.memory.estimate import logits_per_chunk
from aios_ray.training.compute.layers import layers_of
from aios_ray.training.compute.log_probs import LogProbModel
from aios_ray.training.devices import DTYPES, resolve_precision
from aios_ray.training.meter import allowed_gpu_bytes
from aios_ray.training.parallel.mesh import Mesh


@dataclass(frozen=True)
class ParallelModel:
    """A model that is spread over a mesh. All workers must make the same passes through it."""

    log_probs: LogProbModel
    mesh: Mesh
    weights: dict[str, nn.Parameter]
    """The trained weights in fp32. During a pass, the model's own parameters are copies of them."""
    units: list[FSDPModule]

    def before_pass(self, is_last: bool) -> None:
        """Replicas exchange gradients only during a step's last backward pass. Shards do in every one."""
        if not self.units:
            return
        root = self.units[-1]
        if self.mesh.weight_shards > 1:  # Whole gradients would not fit.
            root.set_requires_all_reduce(is_last)
        else:
            root.set_requires_gradient_sync(is_last)
            root.set_reshard_after_backward(is_last)

    def drop_copies(self) -> None:
        """After passes with no backward pass, whose copies would outlive a change of the weights."""
        for unit in self.units:
            unit.reshard()

    def drop_gradients(self) -> None:
        for weight in self.weights.values():
            weight.grad = None


def parallelize(model: PreTrainedModel, mesh: Mesh, settings: TrainSettings) -> ParallelModel:
    """Bring `model` to the mesh's devices, a layer at a time, so that no worker needs room for all of it.

    Trained weights become fp32, and layers compute from copies of them in the settings' precision. Each layer
    is made ready to be compiled and recomputed, which `fast_paths` then turns on.
    """
    device = mesh.group.device
    precision = resolve_precision(settings.precision, device)
    computed, sharded = DTYPES[precision], mesh.weight_shards > 1
    # Not by what is free just now: the size of a chunk is a part of the compiled loss's key.
    chunk = logits_per_chunk(allowed_gpu_bytes(device, settings) if device.type == "cuda" else None)
    log_probs = LogProbModel(model, device, precision, chunk)
    policy = MixedPrecisionPolicy(computed, torch.float32, cast_forward_inputs=False)
    units: list[FSDPModule] = []
    for unit in [*layers_of(model), log_probs]:
        for weight in unit.parameters():
            if not isinstance(weight, DTensor):
                dtype = torch.float32 if weight.requires_grad else computed
                weight.data = weight.data.to(device).to(dtype, copy=weight.requires_grad)
        if mesh.group.size == 1 and precision == "fp32":
            continue  # There is nothing to copy or to exchange.
        fully_shard(
            unit,
            mesh=mesh.for_weights,
            mp_policy=policy,
            # Whole copies are made once a step, and frozen weights that are whole need none.
            reshard_after_forward=sharded and unit is not log_probs,
            ignored_params=None if sharded else {w for w in unit.parameters() if not w.requires_grad},
        )
        assert isinstance(unit, FSDPModule)
        if device.type == "cuda" and not sharded:
            unit.set_custom_reduce_scatter(_MainStreamMemory())  # type: ignore[arg-type]
        units.append(unit)
    if not units:
        log_probs.to(device)  # For the buffers, which FSDP moves itself.
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for wrapped in [] if sharded else units:
        # To accumulate, FSDP looks at each unit's copies, even in a vision tower that never makes them.
        wrapped.unshard()
        wrapped.reshard()
    return ParallelModel(log_probs, mesh, weights, units)


class _MainStreamMemory:
    """Where FSDP gets the memory of reduced gradients when each shard is whole, and nothing is scattered.

    torch keeps a pool for each stream. From FSDP's side stream, these could not reuse the memory of the
    accumulated gradients that they replace, and a GPU would need four more bytes for each parameter.
    """

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        with torch.cuda.stream(torch.cuda.default_stream(device)):
            return torch.empty(*size, dtype=dtype, device=device)
