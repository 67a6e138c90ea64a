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

TOLERANCE = {"fp32": 1e-3, "bf16": 0.1}
"""How far rounding may move the states that a whole model ends with."""


class Trial(NamedTuple):
    log_probs: Tensor
    states: Tensor
    """What the output layer got, for the tokens that predict a label."""
    gradient: Tensor
    """Of the sum of `log_probs`, for each token's embedding. Empty if there was no backward pass."""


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
    gradient = torch.empty(0)
    if backward:
        # The weights' own gradients are most of the work, and only FSDP's hooks need them.
        log_probs.sum().backward(inputs=None if parallel.units else embedded[:1])
        parallel.drop_gradients()
        assert embedded[0].grad is not None
        gradient = embedded[0].grad.flatten(0, -2).float()
    return Trial(log_probs.detach(), states[0].flatten(0, -2)[micro.positions].float(), gradient)


def differs(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether the relative error is above `tolerance`, or not a number."""
    return not bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm())
