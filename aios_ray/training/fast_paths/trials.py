"""Short rows, and passes over them that keep what the checks compare."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from aios_ray.batching.batch import Batch
from aios_ray.batching.micro_batches import MicroBatch
from aios_ray.batching.shuffle import noise
from aios_ray.training.compute.log_probs import LogProbModel
from aios_ray.training.parallel.mesh import local
from aios_ray.training.parallel.parallelize import ParallelModel

_TOLERANCE = {"fp32": 1e-3, "bf16": 0.1}
_GRADIENT_TOLERANCE = {"fp32": 1e-2, "bf16": 0.4}
_NEGLIGIBLE = 0.05
_NORM_FACTOR = {"fp32": 1.05, "bf16": 4.0}


class Trial(NamedTuple):
    """The gradients are those of the sum of `log_probs`, and empty if there was no backward pass."""

    log_probs: Tensor
    states: Tensor
    """What the output layer got, for the tokens that predict a label."""
    gradient: Tensor
    """For the embedding of each of those tokens."""
    leak: bool
    """Whether a token before the first of them has a gradient."""
    weight_norms: Tensor
    """Of the trained weights' gradients, if they were asked for."""

    def differs_from(self, expected: "Trial", precision: str) -> bool:
        """Whether by more than rounding, in anything that `expected` has."""
        tolerance, gradient_tolerance = _TOLERANCE[precision], _GRADIENT_TOLERANCE[precision]
        return (
            _tokens_differ(self.states, expected.states, precision, tolerance)
            or differs(self.log_probs, expected.log_probs, tolerance)
            or _tokens_differ(self.gradient, expected.gradient, precision, gradient_tolerance)
            or _norms_differ(self.weight_norms, expected.weight_norms, _NORM_FACTOR[precision])
        )


def made_up_rows(model: LogProbModel, lengths: Sequence[int]) -> Batch:
    """Return one sequence of random tokens, all of them labels that can be."""
    batch = Batch.empty(np.array(lengths), np.array([0, len(lengths)]))
    batch.tokens[:] = noise(len(batch.tokens), 0) % np.uint64(min(model.config.vocab_size, 1000))
    batch.predicted[:] = True
    batch.predicted[batch.starts[:-1]] = False
    return batch


def run_trial(
    parallel: ParallelModel, micro: MicroBatch, backward: bool = False, to_weights: bool = False
) -> Trial:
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
    found = states[0].flatten(0, -2)[micro.positions].float()
    if not backward:
        return Trial(log_probs, found, torch.empty(0), False, torch.empty(0))
    # The weights' own gradients are most of the work, but FSDP's hooks need them.
    log_probs.sum().backward(inputs=None if to_weights or parallel.units else embedded[:1])
    norms = _gradient_norms(parallel) if to_weights else torch.empty(0)
    parallel.drop_gradients()
    assert embedded[0].grad is not None
    gradient = embedded[0].grad.flatten(0, -2)
    leak = bool(gradient[: micro.positions[0]].any())
    return Trial(log_probs.detach(), found, gradient[micro.positions].float(), leak, norms)


def _gradient_norms(parallel: ParallelModel) -> Tensor:
    """Return that of each trained weight but the experts', which rounding can send other tokens to."""
    zero = torch.zeros((), device=parallel.log_probs.device)
    gradients = [weight.grad for name, weight in parallel.weights.items() if "expert" not in name]
    squares = [zero if gradient is None else local(gradient).norm().square() for gradient in gradients]
    return parallel.mesh.group.table(torch.stack([zero, *squares])).sum(0).sqrt()


def _tokens_differ(found: Tensor, expected: Tensor, precision: str, tolerance: float) -> bool:
    """In bf16, whether most do: in a real model, rounding alone can double a single token's gradient."""
    if not len(expected):
        return False
    if precision == "fp32":
        return differs(found, expected, tolerance)
    close = (found - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)
    return not bool(close.float().mean() > 0.5 and found.isfinite().all())


def _norms_differ(found: Tensor, expected: Tensor, factor: float) -> bool:
    """Whether any is off by `factor`. A gradient that ought to be zero is all rounding, and is let off."""
    if not len(expected):
        return False
    floor = _NEGLIGIBLE * expected.mean()
    return not bool(((found <= factor * expected + floor) & (expected <= factor * found + floor)).all())


def differs(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether the relative error is above `tolerance`, or not a number."""
    return not bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm())
