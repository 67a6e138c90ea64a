"""Following a submitted job to its end, and finding its log afterwards.

Every look is a short request of its own. There is no watch or stream that could drop or expire, and a
server that stays away for a while costs only the looks that it missed.
"""

import re
import time
from collections.abc import Callable, Iterable
from math import inf

from aios_ray import console
from aios_ray.errors import AiosError
from aios_ray.submit.jobs import NO_CLUSTER, PROGRAM, ClusterUnreachable, Jobs, Status
from aios_ray.submit.on_head import stored_log

POLL_SECONDS = 2.0
OBSTACLE_SECONDS = 10.0
PATIENCE_SECONDS = 900.0
"""For a cluster that does not answer or is gone, and for a job that the operator does not move on."""

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_RAY_CHATTER = re.compile(
    rf"^[-\d]+ [\d:,]+\s+(INFO|SUCC) \w+\.py:\d+ --|^Running entrypoint for job |{PROGRAM} "
)


def find(jobs: Jobs, name: str) -> Status | None:
    """The job of that name, or else the newest job of the run of that name."""
    return jobs.status(name) or next((job for job in reversed(jobs.all()) if job.run == name), None)


def missing(jobs: Jobs, name: str) -> AiosError:
    return AiosError(f"There is no job {name} {jobs.where}. `aios jobs ls {jobs.options}` lists them.")


def readable(lines: Iterable[str]) -> list[str]:
    """Without what Ray's own commands say about submitting."""
    plain = (_COLOURS.sub("", line).rstrip("\r") for line in lines)
    return [line for line in plain if not _RAY_CHATTER.search(line)]


def follow(jobs: Jobs, name: str, show: Callable[[str], None]) -> Status:
    """Pass the log to `show`, and note each change of state. Returns only if the job has succeeded."""
    try:
        status, shown = _until_ended(jobs, name, show)
    except KeyboardInterrupt:
        console.note(f"The job goes on. To end it: aios jobs cancel {name} {jobs.options}")
        raise
    if status.state == "succeeded":
        return status
    # Ray's message repeats the end of the log.
    lines = [line for line in readable(status.message.splitlines()) if line not in shown]
    cause = "\n".join(lines).replace(", last available logs (truncated to 20,000 chars):", ".")
    raise AiosError(
        f"The job {name} {'failed' if status.state == 'failed' else 'was stopped'}. {cause}".strip()
    )


def whole_log(jobs: Jobs, name: str, storage: str | None, stored: bool) -> list[str]:
    """From the cluster while that has it, else from the storage, else the end that the status keeps."""
    status = find(jobs, name)
    if status and not stored and ((lines := readable(jobs.log(status.name)())) or not status.ended):
        return lines
    message = readable(status.message.splitlines()) if status and not stored else []
    site = jobs.site(storage or (status.storage if status else None))
    try:
        if reason := site.out_of_reach():
            raise AiosError(f"The log of {name} can only be in the storage, but {reason}.")
        lines = stored_log(str(site.storage), status.name if status else name)
    except AiosError as error:
        if not message:
            raise
        console.warn(str(error))
        lines = []
    if not (lines or status):
        raise missing(jobs, name)
    return lines or message


def _until_ended(jobs: Jobs, name: str, show: Callable[[str], None]) -> tuple[Status, set[str]]:
    new_lines, recent = jobs.log(name), list[str]()
    state, pending_reasons = "", set[str]()
    changed = answered = cluster_seen = time.monotonic()
    next_obstacles, away = 0.0, False
    while True:
        now = time.monotonic()
        try:
            status = jobs.status(name)
            if status is None:
                raise AiosError(f"The job {name} is gone: it was cancelled, or its cluster was replaced.")
            if status.state != state and not status.ended:
                state, changed = status.state, now
                console.note(f"The job {name} is {state}.")
            for line in readable(new_lines()):  # After the status, so that an ended job's log is whole.
                show(line)
                recent = [*recent[-50:], line]
            if status.ended:
                return status, set(recent)
            if now >= next_obstacles:
                found = jobs.pending_reasons(name)
                for obstacle in (obstacle for obstacle in found if obstacle not in pending_reasons):
                    console.note(f"Waiting: {obstacle}")
                pending_reasons, next_obstacles = set(found), now + OBSTACLE_SECONDS
            if state == "new" and now - changed > PATIENCE_SECONDS:
                raise AiosError(
                    f"No operator has taken the job {name}. It starts once KubeRay's operator runs."
                )
            # KubeRay's deadline ends once the submitter is made, and it misses a cluster that is gone.
            cluster_seen = cluster_seen if any(o.endswith(NO_CLUSTER) for o in pending_reasons) else now
            late = state == "starting" and now - changed > (status.start_seconds or inf) + PATIENCE_SECONDS
            if late or now - cluster_seen > PATIENCE_SECONDS:
                raise AiosError(
                    " ".join([f"The job {name} is stuck.", *sorted(pending_reasons)])
                    + f" To end it: aios jobs cancel {name} {jobs.options}"
                )
            answered, away = now, False
        except ClusterUnreachable as error:
            if away and now - answered > PATIENCE_SECONDS:
                raise AiosError(
                    f"{error} The job may well go on: `aios jobs logs {name} --follow {jobs.options}`."
                ) from error
            if not away:
                console.warn(f"{error} Trying on.")
                answered, away = now, True
        # Ray's Jobs API sends the whole log each time, so a job that has run for long is asked less often.
        time.sleep(POLL_SECONDS * min(1 + (now - changed) / 600, 10))
