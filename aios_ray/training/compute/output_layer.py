"""The log-probabilities of labels, with the logits of only a chunk of them in memory at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from aios_ray.training.compute.compiling import Compilable, Compiler
from aios_ray.training.devices import autocast


def softmax_errors(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each target's log-probability, and the gradient of its negative with respect to the logits.

    That gradient is each token's probability, less one at the target. Autograd would fill and read two more
    tensors of the logits' size to find it.
    """
    log_probs = logits.log_softmax(-1, torch.float32)
    picked = log_probs.gather(1, targets[:, None])
    errors = log_probs.exp_().to(logits.dtype).scatter_(1, targets[:, None], picked.expm1().to(logits.dtype))
    return picked[:, 0], errors


class ChunkedOutputLayer:
    def __init__(
        self, model: PreTrainedModel, precision: str, logits_per_chunk: int, compiler: Compiler
    ) -> None:
        self._head, self._config = model.get_output_embeddings(), model.config.get_text_config()
        self._precision, self._compiler = precision, compiler
        self._compiled_errors = Compilable(softmax_errors, compiler)
        self._rows = max(2, logits_per_chunk // self._config.vocab_size)

    def __call__(self, states: Tensor, targets: Tensor, uniform_gradient: bool) -> Tensor:
        """Return the log-probability of each target, given the state before it.

        `uniform_gradient` promises that all of them will get the same gradient, as in a sum. The output
        layer's own gradient can then be taken at once; otherwise the backward pass makes the logits again.
        """
        if not torch.is_grad_enabled():
            chunks = self._chunks(states, targets)
            return torch.cat(
                [picked_log_probs(self._logits(chunk), chunk_targets) for chunk, chunk_targets in chunks]
            )
        weights = [weight for weight in self._head.parameters() if weight.requires_grad]
        return _LogProbs.apply(self, uniform_gradient or not weights, targets, states, *weights)

    def gradients(
        self, states: Tensor, targets: Tensor, weights: tuple[Tensor, ...], scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the log-probabilities, and the gradients of minus their sum, each times its scale."""
        log_probs, state_grads = [], []
        weight_grads: list[Tensor] = []
        for number, (chunk, chunk_targets) in enumerate(self._chunks(states.detach(), targets)):
            with torch.enable_grad():
                logits = self._logits(chunk.requires_grad_())
            picked, errors = self._errors(logits.detach(), chunk_targets)
            if scales is not None:
                errors *= scales.split(self._rows)[number][:, None]
            chunk_grad, *parts = torch.autograd.grad(
                logits, [chunk, *weights], errors, materialize_grads=True
            )
            log_probs.append(picked)
            state_grads.append(chunk_grad)
            weight_grads = list(map(Tensor.add_, weight_grads, parts)) or [part.float() for part in parts]
            del logits, errors, parts  # Before the next chunk's are made.
        return torch.cat(log_probs), torch.cat(state_grads), weight_grads

    def _chunks(self, states: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(states.split(self._rows), targets.split(self._rows), strict=True)

    def _errors(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return `softmax_errors`. One graph serves any chunk of 2 or more labels, tuned for a full one."""
        if len(targets) < 2 or not self._compiler.enabled:
            return softmax_errors(logits, targets)
        targets = targets.clone()  # Or its offset among all targets would be a part of the graph.
        for tensor in (logits, targets):
            torch._dynamo.mark_dynamic(tensor, 0, hint_override=self._rows)
        return self._compiled_errors(logits, targets)

    def _logits(self, states: Tensor) -> Tensor:
        with autocast(states.device, self._precision):
            logits = self._head(states)
        if scale := getattr(self._config, "logit_scale", None):
            logits = logits * scale
        if divisor := getattr(self._config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits


def picked_log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    return -cross_entropy(logits.float(), targets, reduction="none")


class _LogProbs(torch.autograd.Function):
    """Keeps no logits for the backward pass: either their gradients, or what it takes to make them again."""

    @staticmethod
    def forward(
        ctx: Any, layer: ChunkedOutputLayer, at_once: bool, targets: Tensor, states: Tensor, *weights: Tensor
    ) -> Tensor:
        ctx.layer, ctx.at_once = layer, at_once
        if not at_once:
            ctx.save_for_backward(states, targets, *weights)
            return layer(states, targets, False)
        log_probs, state_grads, weight_grads = layer.gradients(states, targets, weights)
        ctx.save_for_backward(state_grads, *weight_grads)
        return log_probs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.at_once:
            states, targets, *weights = ctx.saved_tensors
            _, state_grads, weight_grads = ctx.layer.gradients(states, targets, tuple(weights), -gradient)
            return None, None, None, state_grads, *weight_grads
        state_grads, *weight_grads = ctx.saved_tensors
        common = -gradient[:1].sum()  # Zero if there are no labels.
        return None, None, None, state_grads.mul_(-gradient[:, None]), *(w.mul_(common) for w in weight_grads)
