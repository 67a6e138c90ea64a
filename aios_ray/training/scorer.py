"""The loss of a micro-batch, with logits only where there are labels, and only a chunk of them at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from aios_ray.batching.shares import MicroBatch
from aios_ray.runs.memory import LOGITS_PER_CHUNK
from aios_ray.training.attention import BY_ROW, row_arguments

_CPU_LOGITS_PER_CHUNK = 1 << 25


class Scorer(nn.Module):
    """The module that DDP and FSDP wrap, so that the output layer runs inside their forward pass."""

    def __init__(self, model: PreTrainedModel, device: torch.device, precision: str) -> None:
        super().__init__()
        self.model, self.device, self.precision = model, device, precision
        self.packs = True
        """Whether rows may share a line. `probe` decides this and `chunks`."""
        self.chunks = True
        self.logits_per_chunk = LOGITS_PER_CHUNK if device.type == "cuda" else _CPU_LOGITS_PER_CHUNK
        self._config = model.config.get_text_config()

    def forward(self, micro: MicroBatch, **extra: Any) -> torch.Tensor:
        """The sum of the losses of all labels."""
        input_ids, position_ids, positions, targets = (
            torch.from_numpy(array).to(self.device, non_blocking=True)
            for array in (micro.input_ids, micro.position_ids, micro.positions, micro.targets)
        )
        if self.packs:
            extra["position_ids"] = position_ids
        if self._config._attn_implementation == BY_ROW:
            extra |= row_arguments(torch.from_numpy(micro.lengths), self.device)
        labelled = []

        def intercept(_head: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            """Take the labelled states, and leave the model's own output layer next to nothing to do."""
            states = inputs[0].flatten(0, -2)
            labelled.append(states.index_select(0, positions))
            return (states[:1] if self.chunks else labelled[0]).unsqueeze(0)

        head = self.model.get_output_embeddings()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16"):
            with head.register_forward_pre_hook(intercept):
                # A cache, or any attention mask, would let packed rows see each other.
                logits = self.model(input_ids=input_ids, use_cache=False, **extra).logits
            if not self.chunks:
                return cross_entropy(logits[0].float(), targets, reduction="sum")
            rows = max(1, self.logits_per_chunk // logits.shape[-1])
            weights = [w for w in head.parameters() if w.requires_grad]
            return _InChunks.apply(
                self._logits, rows, torch.is_grad_enabled(), targets, labelled[0], *weights
            )

    def _logits(self, states: torch.Tensor) -> torch.Tensor:
        logits = self.model.get_output_embeddings()(states)
        if scale := getattr(self._config, "logit_scale", None):
            logits = logits * scale
        if divisor := getattr(self._config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits


class _InChunks(torch.autograd.Function):
    """Takes each chunk's gradients at once, so that its logits are neither kept nor computed again."""

    @staticmethod
    def forward(
        ctx: Any,
        logits_of: Callable[[torch.Tensor], torch.Tensor],
        rows: int,
        learning: bool,
        targets: torch.Tensor,
        states: torch.Tensor,
        *weights: torch.Tensor,
    ) -> torch.Tensor:
        losses, of_states = [], []
        of_weights: list[torch.Tensor] = []
        for chunk, wanted in zip(states.detach().split(rows), targets.unsqueeze(1).split(rows), strict=True):
            with torch.set_grad_enabled(learning):
                logits = logits_of(chunk.requires_grad_())
            log_chances = logits.log_softmax(-1, torch.float32)
            picked = log_chances.gather(1, wanted)
            losses.append(-picked.sum())
            if not learning:
                continue
            # The loss's gradient is each token's chance, less one at the label. Autograd would fill and
            # read two more tensors of the logits' size to find that.
            errors = torch.exp(log_chances, out=logits.detach())
            errors.scatter_(1, wanted, picked.expm1().to(errors.dtype))
            del log_chances
            of_chunk, *parts = torch.autograd.grad(logits, [chunk, *weights], errors, materialize_grads=True)
            of_states.append(of_chunk)
            of_weights = list(map(torch.Tensor.add_, of_weights, parts)) or [part.float() for part in parts]
        if learning:
            ctx.save_for_backward(torch.cat(of_states), *of_weights)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, None, None, *(gradient.mul_(scale) for gradient in ctx.saved_tensors)
