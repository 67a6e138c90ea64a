"""The training loop of one worker."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing

from aios_ray.batching.batch import Batch
from aios_ray.batching.feed import batches
from aios_ray.batching.plan import Plan
from aios_ray.runs.metrics import Metrics
from aios_ray.training.checkpoint import Saver
from aios_ray.training.meter import peak_flops_of, peak_memory
from aios_ray.training.optimizer import learning_rate
from aios_ray.training.trainer import Trainer


def train_steps(
    trainer: Trainer,
    plan: Plan,
    held_out: dict[str, Batch],
    done: int,
    saver: Saver,
    record: Callable[[Metrics], None],
    timed: Callable[[str], AbstractContextManager[None]],
    must_stop: Callable[[], bool],
) -> int:
    """Train the steps after `done`, until the last or until some worker must stop. Return the step reached.

    That step's checkpoint is in the storage by then.
    """
    train, group, steps = trainer.settings, trainer.model.mesh.group, plan.layout.steps
    first = _evaluated(trainer, held_out, "initial_eval_loss") if done == 0 else {}
    saved_at, waited = time.monotonic(), 0.0

    def signals() -> list[float]:
        """Clocks and signals differ between workers, and all of them must take the same turn."""
        overdue = time.monotonic() - saved_at > 60 * (train.checkpoint_every_minutes or math.inf)
        return [must_stop(), overdue, waited, peak_memory(group.device)]

    with closing(batches(plan, done + 1)) as feed:
        for step in range(done + 1, steps + 1):
            started = time.monotonic()
            batch = next(feed)
            waited = time.monotonic() - started
            rate = learning_rate(train, step, steps)
            result = trainer.step(batch, step, rate, signals)
            stop, overdue, longest_wait, memory = result.signals
            saver.check()

            metrics = {
                "step": step,
                "epoch": plan.epoch(step) + 1,
                **result.terms,
                "grad_norm": result.grad_norm,
                "learning_rate": rate,
                **_throughput(trainer, batch, time.monotonic() - started),
                "data_wait_seconds": round(longest_wait, 6),
                "peak_memory_bytes": int(memory),
                **(first if step == 1 else {}),
            }
            if step == steps or step % train.eval_every_steps == 0:
                metrics |= _evaluated(trainer, held_out, "eval_loss")
            record(metrics)

            done = step
            if stop or step == steps:
                with timed("last_checkpoint"):
                    saver.save(step)
                    saver.wait()
                break
            if overdue or step % train.checkpoint_every_steps == 0:
                with timed("checkpoint_stall"):
                    saver.save(step)
                saved_at = time.monotonic()
    return done


def _throughput(trainer: Trainer, batch: Batch, seconds: float) -> Metrics:
    group = trainer.model.mesh.group
    metrics = {
        "rows": len(batch.lengths),
        "tokens": len(batch.tokens),
        "trained_tokens": batch.labels,
        "workers": group.size,
        "seconds": round(seconds, 6),
        "tokens_per_second": round(len(batch.tokens) / seconds, 1),
    }
    if trainer.model.log_probs.precision == "bf16" and (peak := peak_flops_of(group.device)):
        flops = float(trainer.batching.cost.of_rows(batch).sum())
        metrics["mfu"] = round(flops / seconds / (peak * group.size), 4)
    return metrics


def _evaluated(trainer: Trainer, held_out: dict[str, Batch], name: str) -> Metrics:
    if not held_out:
        return {}
    overall, by_source = trainer.evaluate(held_out)
    return {name: overall, f"{name}_by_source": by_source}
