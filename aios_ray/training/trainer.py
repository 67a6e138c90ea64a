"""Taking steps: a parallel model, an objective and an optimizer, put together."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from aios_ray.batching.batch import Batch
from aios_ray.batching.micro_batches import MicroBatch, MicroBatching, share
from aios_ray.batching.shuffle import mixed
from aios_ray.errors import AiosError
from aios_ray.job import TrainSettings
from aios_ray.training.devices import to_device
from aios_ray.training.objectives import LOSS, Objective
from aios_ray.training.optimizer import AdamW
from aios_ray.training.parallel.parallelize import ParallelModel


class NotFinite(AiosError):
    """All workers raise it at the same step."""


@dataclass(frozen=True)
class StepResult:
    terms: dict[str, float]
    """The objective's terms, as means over the whole batch."""
    grad_norm: float
    """Before clipping."""
    signals: list[float]
    """The highest that any worker gave, of each."""


class Trainer:
    def __init__(
        self, model: ParallelModel, objective: Objective, batching: MicroBatching, settings: TrainSettings
    ) -> None:
        self.model, self.objective, self.batching, self.settings = model, objective, batching, settings
        self.optimizer = AdamW(model.weights, settings)

    def step(
        self, batch: Batch, step: int, learning_rate: float, signals: Callable[[], Sequence[float]] = tuple
    ) -> StepResult:
        """Take one optimizer step on `batch`, which every worker has whole.

        The step waits for the device once, for one exchange between the workers. `signals` gives numbers of
        the caller's to go along. The update is still running when this returns.
        """
        model, group = self.model, self.model.mesh.group
        count = max(self.objective.count(batch), 1)
        micro_batches, sums = self._share(batch, self.batching), []
        for micro in micro_batches:
            # The random state follows from the step, so a resumed run draws the same dropout.
            torch.manual_seed(mixed(self.settings.seed, step, micro.number))
            model.before_pass(is_last=micro is micro_batches[-1])
            terms = self.objective.terms(model.log_probs(micro, self.objective.uniform_gradient), micro)
            # FSDP averages over the workers, and the step wants their sum.
            (terms[LOSS] * (group.size / count)).backward()
            sums.append(torch.stack([term.detach().double() for term in terms.values()]))
        own = [
            torch.stack(sums).sum(0),
            self.optimizer.squared_gradient_norm(),
            to_device(torch.tensor(signals(), dtype=torch.float64), group.device),
        ]
        of_terms, squares, signalled = group.table(torch.cat(own)).split([len(part) for part in own], 1)
        result = StepResult(
            dict(zip(terms, (of_terms.sum(0) / count).tolist(), strict=True)),
            math.sqrt(squares.sum().item() / model.mesh.replicas),
            signalled.amax(0).tolist(),
        )
        if not (math.isfinite(result.terms[LOSS]) and math.isfinite(result.grad_norm)):
            raise NotFinite(
                f"Step {step} is not finite: the loss is {result.terms[LOSS]:.4g}, and the gradient norm "
                f"{result.grad_norm:.4g}. It was not applied. `aios inspect JOB --step {step}` shows its "
                "rows. Lower train.learning_rate or mend the data, then add --restart."
            )
        self.optimizer.update(step, learning_rate, result.grad_norm)
        model.drop_gradients()
        return result

    @torch.no_grad()
    def evaluate(self, sources: dict[str, Batch]) -> tuple[float, dict[str, float]]:
        """Return the mean loss over all held-out rows, and over those of each source."""
        log_probs, group = self.model.log_probs, self.model.mesh.group
        totals = torch.zeros(len(sources), dtype=torch.float64, device=group.device)
        log_probs.eval()
        with log_probs.compiler.paused():  # Compiling again would take longer than these few passes.
            for position, batch in enumerate(sources.values()):
                for micro in self._share(batch, replace(self.batching, fixed_length=False)):
                    totals[position] += self.objective.terms(log_probs(micro), micro)[LOSS]
        log_probs.train()
        self.model.drop_copies()
        sums = group.table(totals).sum(0).tolist()
        counts = [max(self.objective.count(batch), 1) for batch in sources.values()]
        return sum(sums) / sum(counts), {
            name: total / count for name, total, count in zip(sources, sums, counts, strict=True)
        }

    def _share(self, batch: Batch, batching: MicroBatching) -> list[MicroBatch]:
        vocabulary, mesh = self.model.log_probs.config.vocab_size, self.model.mesh
        if (highest := int(batch.tokens.max())) >= vocabulary:
            raise AiosError(
                f"The data has the token {highest:,}, but the model's embedding has {vocabulary:,} "
                "rows. Use the model's own tokenizer, and tokenizer.reserved_slot_tokens for new tags."
            )
        return share(batch, mesh.data_rank, mesh.data_size, batching)
