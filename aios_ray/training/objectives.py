"""Objectives: the loss, as a function of the labels' log-probabilities."""

from typing import Protocol, final

from torch import Tensor

from aios_ray.batching.batch import Batch
from aios_ray.batching.micro_batches import MicroBatch

LOSS = "loss"


class Objective(Protocol):
    """A loss. The trainer sums its terms over all micro-batches and ranks, and divides them by `count`."""

    uniform_gradient: bool
    """Whether all log-probabilities get the same gradient, which spares the output layer a second pass.

    If it is true of a loss that weights its labels unequally, the gradients are silently wrong.
    """

    def count(self, batch: Batch) -> int:
        """Return the number that the sums over the whole `batch` are divided by, such as its labels."""

    def terms(self, log_probs: Tensor, micro_batch: MicroBatch) -> dict[str, Tensor]:
        """Return sums over one micro-batch, always under the same names.

        The one named `loss` is minimized, and all are recorded. Filler has no labels, and must add nothing.
        """


@final
class SupervisedObjective:
    """The mean negative log-likelihood of all labels."""

    uniform_gradient = True

    def count(self, batch: Batch) -> int:
        return batch.labels

    def terms(self, log_probs: Tensor, micro_batch: MicroBatch) -> dict[str, Tensor]:
        return {LOSS: -log_probs.sum()}
