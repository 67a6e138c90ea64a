"""Made-up rows, and passes over them that keep what the checks compare."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from aios_ray.batching.batch import Batch
from aios_ray.batching.shares import MicroBatch
from aios_ray.batching.shuffle import noise
from aios_ray.training.compute.log_probs import LogProbModel
from aios_ray.training.parallelize import ParallelModel

_TOLERANCE = {"fp32": 1e-3, "bf16": 0.1}
_GRADIENT_TOLERANCE = {"fp32": 1e-2, "bf16": 0.4}


class Trial(NamedTuple):
    log_probs: Tensor
    states: Tensor
    """What the output layer got, for the tokens that predict a label."""
    gradient: Tensor
    """Of the sum of `log_probs`, for each token's embedding. Empty if there was no backward pass."""

    def differs_from(self, expected: "Trial", precision: str) -> bool:
        """Whether by more than rounding. Filler at the end of this trial's line does not count."""
        gradient = self.gradient[: len(expected.gradient)]
        return (
            _tokens_differ(self.states, expected.states, precision, _TOLERANCE[precision])
            or differs(self.log_probs, expected.log_probs, _TOLERANCE[precision])
            or _tokens_differ(gradient, expected.gradient, precision, _GRADIENT_TOLERANCE[precision])
        )


def made_up_rows(model: LogProbModel, lengths: Sequence[int]) -> Batch:
    """Return one sequence of random tokens, all of them labels that can be."""
    batch = Batch.empty(np.array(lengths), np.array([0, len(lengths)]))
    batch.tokens[:] = noise(len(batch.tokens), 0) % np.uint64(min(model.config.vocab_size, 1000))
    batch.predicted[:] = True
    batch.predicted[batch.starts[:-1]] = False
    return batch


def run_trial(parallel: ParallelModel, micro: MicroBatch, backward: bool = False) -> Trial:
    model = parallel.log_probs
    embedded: list[Tensor] = []
    states: list[Tensor] = []

    def after_embedding(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        if backward:
            output.retain_grad()
        embedded.append(output)
        return output.clone()

    with (
        torch.set_grad_enabled(backward),
        model.model.get_input_embeddings().register_forward_hook(after_embedding),
        model.model.get_output_embeddings().register_forward_pre_hook(
            lambda _, given: states.append(given[0].detach())
        ),
    ):
        log_probs = model(micro, True)
    gradient = torch.empty(0, device=model.device)
    if backward:
        # The weights' own gradients are most of the work, and only FSDP's hooks need them.
        log_probs.sum().backward(inputs=None if parallel.units else embedded[:1])
        parallel.drop_gradients()
        assert embedded[0].grad is not None
        gradient = embedded[0].grad.flatten(0, -2).float()
    return Trial(log_probs.detach(), states[0].flatten(0, -2)[micro.positions].float(), gradient)


def _tokens_differ(found: Tensor, expected: Tensor, precision: str, tolerance: float) -> bool:
    """In bf16, whether most do: in a real model, rounding alone can double a single token's gradient."""
    if precision == "fp32" or not len(expected):
        return differs(found, expected, tolerance)
    close = (found - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)
    return not bool(close.float().mean() > 0.5 and found.isfinite().all())


def differs(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether the relative error is above `tolerance`, or not a number."""
    return not bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm())
