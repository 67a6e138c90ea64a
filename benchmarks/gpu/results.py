"""What was measured. It is stored as JSON, so that the sides of a workload can run in separate commands."""

from statistics import median
from typing import Any

import msgspec

from benchmarks.gpu.workloads import FIRST_TIMED_STEP


class Step(msgspec.Struct):
    """A line of `metrics.jsonl`. The peer writes the same keys."""

    tokens: int
    trained_tokens: int
    seconds: float
    loss: float
    grad_norm: float
    peak_memory_bytes: int
    mfu: float | None = None

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


class Profile(msgspec.Struct):
    shares: dict[str, float]
    """The share of the traced time that each kind of kernel took, and `idle`. They add up to 1."""
    largest_other: dict[str, float]
    """The kernels of the kind `other` that took longest, with their shares."""


class Result(msgspec.Struct):
    """One side of one workload. What was measured before a failure is kept beside it."""

    machine: str = ""
    failure: str | None = None
    steps: list[Step] = []
    path: dict[str, Any] = {}
    """How the side computed: its micro-batch, its attention and so on."""
    seconds: dict[str, float] = {}
    """What aios took besides its steps: `load`, `export` and so on."""
    estimated_memory_bytes: int | None = None
    start_seconds: float | None = None
    profile: Profile | None = None

    @property
    def timed_steps(self) -> list[Step]:
        return self.steps[FIRST_TIMED_STEP - 1 :]

    @property
    def tokens_per_second(self) -> float | None:
        return median(step.tokens_per_second for step in self.timed_steps) if self.timed_steps else None

    @property
    def mfu(self) -> float | None:
        known = [step.mfu for step in self.timed_steps if step.mfu is not None]
        return median(known) if known else None

    @property
    def peak_memory_bytes(self) -> int | None:
        return max((step.peak_memory_bytes for step in self.steps), default=None)


Results = dict[str, dict[str, Result]]
"""By workload, then by side."""


def decode_steps(lines: bytes) -> list[Step]:
    return msgspec.json.Decoder(Step).decode_lines(lines)
