"""A model spread over the workers, with its optimizer: one step of training, and the held-out loss."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from aios_ray.batching.batch import Batch
from aios_ray.batching.shares import MicroBatch, share
from aios_ray.batching.shuffle import mixed
from aios_ray.errors import AiosError, UsageError
from aios_ray.job import TrainSettings
from aios_ray.training.group import Group
from aios_ray.training.mesh import local, whole
from aios_ray.training.model import DTYPES, layers_of
from aios_ray.training.optimizer import MOMENTS, adamw
from aios_ray.training.probe import probe
from aios_ray.training.scorer import Scorer

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class NotFinite(AiosError):
    """All workers raise it at the same step."""


@dataclass(frozen=True)
class Learned:
    loss: float
    grad_norm: float
    """Before clipping."""


class Learner:
    def __init__(
        self, model: "PreTrainedModel", train: TrainSettings, group: Group, longest_row: int
    ) -> None:
        self.train, self.group = train, group
        self.scorer = Scorer(model, group.device, _precision(train, group.device))
        self._vocabulary = model.config.get_text_config().vocab_size
        self._place()
        self.notes, unused_weights = probe(self.scorer, group, longest_row)
        if train.activation_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise UsageError(
                    "This model cannot checkpoint activations. Remove train.activation_checkpointing."
                )
            model.activation_checkpointing_enable({"use_reentrant": False})
        if train.compile:
            for layer in layers_of(model):
                # Around a checkpoint, one graph break would leave the whole layer uncompiled.
                for unit in layer.children() if train.activation_checkpointing else [layer]:
                    unit.compile(dynamic=True)
        # Which experts get a gradient depends on the tokens, and so on the worker.
        routed = any("expert" in name for name, _ in model.named_parameters())
        self._synced: nn.Module = self.scorer
        self._has_synced = False
        if isinstance(self.scorer, FSDPModule):
            self.scorer.set_reduce_scatter_unused_params(routed)
        elif group.size > 1:
            self._synced = DistributedDataParallel(
                self.scorer,
                forward_sync_buffers=False,
                init_sync=False,
                find_unused_parameters=unused_weights or routed,
                gradient_as_bucket_view=True,
            )
        self.optimizer = adamw(model, train)

    def learn(self, batch: Batch, step: int, learning_rate: float) -> Learned:
        """One optimizer step on the mean loss over all labels of `batch`, which every worker has whole."""
        labels = max(batch.labels, 1)
        total = torch.zeros(1, dtype=torch.float64, device=self.group.device)
        passes = self._share(batch)
        for micro in passes:
            # The random state follows from the step, so a resumed run draws the same dropout.
            torch.manual_seed(mixed(self.train.seed, step, micro.number))
            # The very first pass syncs too, which makes the gradients views of DDP's buckets, not copies.
            with self._without_sync() if self._has_synced and micro is not passes[-1] else nullcontext():
                loss = self._synced(micro)
                # DDP and FSDP average over the workers, and the step wants their sum.
                (loss * (self.group.size / labels)).backward()
            self._has_synced = True
            total += loss.detach()
        gradients = [weight.grad for weight in self.scorer.parameters() if weight.grad is not None]
        norm = whole(nn.utils.get_total_norm(gradients))
        learned = Learned(self.group.table(total).sum().item() / labels, norm.item())
        if not (math.isfinite(learned.loss) and math.isfinite(learned.grad_norm)):
            raise NotFinite(
                f"Step {step} is not finite: the loss is {learned.loss:.4g}, and the gradient norm "
                f"{learned.grad_norm:.4g}. It was not applied. `aios inspect JOB --step {step}` shows its "
                "rows. Lower train.learning_rate or mend the data, then add --restart."
            )
        limit = self.train.max_grad_norm
        if limit is not None and learned.grad_norm > limit:
            torch._foreach_mul_(list(map(local, gradients)), limit / (learned.grad_norm + 1e-6))
        for parameters in self.optimizer.param_groups:
            parameters["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=self._synced is self.scorer)
        return learned

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")  # Compiling again would take longer than these few passes.
    def evaluate(self, sources: dict[str, Batch]) -> tuple[float, dict[str, float]]:
        """The mean loss over all held-out labels, and over those of each source."""
        self.scorer.eval()
        totals = torch.zeros(len(sources), dtype=torch.float64, device=self.group.device)
        for position, batch in enumerate(sources.values()):
            for micro in self._share(batch):
                totals[position] += self.scorer(micro)
        self.scorer.train()
        self._reshard()
        sums = self.group.table(totals).sum(0).tolist()
        labels = [max(batch.labels, 1) for batch in sources.values()]
        return sum(sums) / sum(labels), {
            name: s / n for name, s, n in zip(sources, sums, labels, strict=True)
        }

    def state(self) -> dict[str, torch.Tensor]:
        """What a checkpoint holds. Trained weights come first, so that an export reads no optimizer state."""
        weights = {name: w for name, w in self.scorer.model.named_parameters() if w.requires_grad}
        state: dict[str, torch.Tensor] = {f"weight/{name}": weight for name, weight in weights.items()}
        for moment in MOMENTS:
            state |= {f"{moment}/{name}": self.optimizer.state[w][moment] for name, w in weights.items()}
        return state

    def _without_sync(self) -> AbstractContextManager[None]:
        """FSDP reduces after every pass all the same: whole gradients would not fit."""
        return self._synced.no_sync() if isinstance(self._synced, DistributedDataParallel) else nullcontext()

    def _share(self, batch: Batch) -> list[MicroBatch]:
        if (highest := int(batch.tokens.max())) >= self._vocabulary:
            raise AiosError(
                f"The data has the token {highest:,}, but the model's embedding has {self._vocabulary:,} "
                "rows. Use the model's own tokenizer, and tokenizer.reserved_slot_tokens for new tags."
            )
        return share(
            batch, self.group.rank, self.group.size, self.train.micro_batch_sequences, self.scorer.packs
        )

    def _place(self) -> None:
        """Bring the weights to the device. Under FSDP, only one layer at a time is whole in fp32."""
        computed, device = DTYPES[self.scorer.precision], self.group.device
        mesh = init_device_mesh(device.type, (self.group.size,)) if self.train.strategy == "fsdp" else None
        policy = MixedPrecisionPolicy(computed, torch.float32, cast_forward_inputs=False)
        for unit in [*layers_of(self.scorer.model), self.scorer]:
            for weight in unit.parameters():
                if not isinstance(weight, DTensor):
                    dtype = torch.float32 if weight.requires_grad else computed
                    weight.data = weight.data.to(device).to(dtype, copy=weight.requires_grad)
            if mesh:
                fully_shard(unit, mesh=mesh, mp_policy=policy)
        if not mesh:  # For the buffers; FSDP moves those itself.
            self.scorer.to(device)

    def _reshard(self) -> None:
        """FSDP keeps the outermost weights gathered after a forward pass, in wait for a backward one."""
        if isinstance(self.scorer, FSDPModule):
            self.scorer.reshard()


def _precision(train: TrainSettings, device: torch.device) -> str:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if train.precision == "bf16" and device.type == "cuda" and not has_bf16:
        raise UsageError(f"{torch.cuda.get_device_name(device)} has no bf16. Set train.precision=fp32.")
    return train.precision if train.precision != "auto" else "bf16" if has_bf16 else "fp32"
