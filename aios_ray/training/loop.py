"""The training loop of one worker."""

import time
from collections.abc import Callable
from contextlib import closing

import torch

from aios_ray.batching.batch import Batch
from aios_ray.batching.feed import batches
from aios_ray.batching.plan import Plan
from aios_ray.runs.journal import Metrics
from aios_ray.training.checkpoint import Saver
from aios_ray.training.learner import Learner
from aios_ray.training.meter import Work, peak_flops, peak_memory
from aios_ray.training.optimizer import learning_rate


def train_steps(
    learner: Learner,
    plan: Plan,
    held_out: dict[str, Batch],
    done: int,
    saver: Saver,
    record: Callable[[Metrics], None],
    must_stop: Callable[[], bool],
) -> int:
    """Train the steps after `done`, until the last or until some worker must stop. Return the step reached.

    That step's checkpoint is in the storage by then.
    """
    train, group, steps = learner.train, learner.group, plan.layout.steps
    work, capacity = Work(learner.scorer.model), _capacity(learner)
    first = _evaluated(learner, held_out, "initial_eval_loss") if done == 0 else {}
    saved_at = time.monotonic()
    with closing(batches(plan, done + 1)) as feed:
        for step in range(done + 1, steps + 1):
            started = time.monotonic()
            batch = next(feed)
            waited = time.monotonic() - started
            rate = learning_rate(train, step, steps)
            learned = learner.learn(batch, step, rate)
            saver.check()

            # Clocks and signals differ between workers, and all of them must take the same turn.
            overdue = time.monotonic() - saved_at > 60 * (train.checkpoint_every_minutes or float("inf"))
            own = [must_stop(), overdue, waited, peak_memory(group.device)]
            stop, overdue, waited, memory = group.table(own).amax(0).tolist()
            seconds = time.monotonic() - started
            metrics = {
                "step": step,
                "epoch": plan.epoch(step) + 1,
                "loss": learned.loss,
                "grad_norm": learned.grad_norm,
                "learning_rate": rate,
                "rows": len(batch.lengths),
                "tokens": len(batch.tokens),
                "trained_tokens": batch.labels,
                "workers": group.size,
                "seconds": round(seconds, 6),
                "data_wait_seconds": round(waited, 6),
                "tokens_per_second": round(len(batch.tokens) / seconds, 1),
                "peak_memory_bytes": int(memory),
                **({"mfu": round(work.flops(batch) / seconds / capacity, 4)} if capacity else {}),
                **(first if step == 1 else {}),
            }
            if step == steps or step % train.eval_every_steps == 0:
                metrics |= _evaluated(learner, held_out, "eval_loss")
            record(metrics)

            done = step
            if stop or overdue or step == steps or step % train.checkpoint_every_steps == 0:
                saver.save(step)
                saved_at = time.monotonic()
            if stop:
                break
        saver.wait()
    return done


def _evaluated(learner: Learner, held_out: dict[str, Batch], name: str) -> Metrics:
    if not held_out:
        return {}
    overall, by_source = learner.evaluate(held_out)
    return {name: overall, f"{name}_by_source": by_source}


def _capacity(learner: Learner) -> float | None:
    """What all the GPUs could compute in a second, where that is known."""
    device = learner.group.device
    if device.type != "cuda" or learner.scorer.precision != "bf16":
        return None
    each = peak_flops(torch.cuda.get_device_name(device))
    return each and each * learner.group.size
