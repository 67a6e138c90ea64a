"""The attempts of a run: each start of its workers, and how it ended."""

from contextlib import suppress

import msgspec

from aios_ray.runs.run import HISTORY, DamagedRecord, Run


class Attempt(msgspec.Struct):
    id: str
    started: str
    workers: int
    device: str
    strategy: str
    resumed_from: int | None = None
    last_step: int | None = None
    ended: str | None = None
    """`finished`, or why not. None while it runs, and if its driver was killed."""
    notes: list[str] = []


class History(msgspec.Struct):
    attempts: list[Attempt] = []


def read_history(run: Run) -> History:
    """Training does not depend on the history, so a damaged one starts anew."""
    with suppress(DamagedRecord):
        return run.read(HISTORY, History) or History()
    return History()


def record(run: Run, attempt: Attempt) -> None:
    others = [earlier for earlier in read_history(run).attempts if earlier.id != attempt.id]
    run.write(HISTORY, History([*others, attempt]))
