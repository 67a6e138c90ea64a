"""What a submitted job is, whether it went through KubeRay or through Ray's Jobs API."""

import base64
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import msgspec

from aios_ray.errors import AiosError, UsageError
from aios_ray.storage import is_uri

FORMAT = 1
PROGRAM = "exec aios run-submitted"
"""Without `exec`, stopping a job that is just starting may end only Ray's shell, and the job runs on."""
MAX_ENTRYPOINT_BYTES = 100_000
"""Linux takes at most 128 KiB in one argument, and KubeRay's whole script is one."""

NO_CLUSTER = "does not exist. Install it again, or cancel the job."
"""Ends the one obstacle that does not pass by itself."""

Command = Literal["prepare", "train"]
State = Literal[
    "new", "queued", "starting", "running", "retrying", "stopping", "succeeded", "failed", "stopped"
]


class ClusterUnreachable(AiosError):
    """A failure to reach the cluster that may pass."""


class JobPayload(msgspec.Struct, frozen=True):
    """All that the cluster is told. The chart's job.yaml writes one too."""

    version: str
    """Of the aios-ray that the job was written for."""
    name: str
    run: str
    command: Command
    job: str
    """The text of a job file."""
    storage: str | None = None
    """None for the head's own default."""
    restart: bool = False
    uploads: dict[str, int] = {}
    """The folders of the storage that the job reads, and how many files each must hold."""
    format: int = FORMAT

    def entrypoint(self) -> str:
        """Base64, since Kubernetes expands `$(NAME)` in it, and then two shells read it."""
        text = f"{PROGRAM} {base64.b64encode(msgspec.json.encode(self)).decode()}"
        if len(text) > MAX_ENTRYPOINT_BYTES:
            raise UsageError(
                f"The job's settings take {len(self.job):,} characters, too many to send; the limit is about "
                "70,000. Name many files with one directory or glob."
            )
        return text

    @classmethod
    def decoded(cls, argument: str) -> Self:
        try:
            fields = msgspec.json.decode(base64.b64decode(argument, validate=True), type=dict)
            if fields.get("format", FORMAT) > FORMAT:
                raise AiosError(
                    f"The job was sent by aios-ray {fields.get('version')}, in format {fields['format']}, "
                    "which is newer than this one reads. Upgrade the cluster's image."
                )
            return msgspec.convert(fields, cls)
        except (ValueError, TypeError, msgspec.MsgspecError) as error:
            raise UsageError(f"This is not what `aios submit` sends ({error}). Use that.") from None


@dataclass(frozen=True)
class Status:
    name: str
    state: State
    created: str
    cluster: str | None = None
    run: str | None = None
    command: str | None = None
    storage: str | None = None
    message: str = ""
    may_run_on: bool = False
    """It counts as failed, but nothing has stopped its Ray job."""
    start_seconds: int | None = None
    """How long it may take to start."""

    @property
    def ended(self) -> bool:
        return self.state in ("succeeded", "failed", "stopped")


@dataclass(frozen=True)
class Site:
    """What the cluster's nodes see."""

    storage: str | None
    """None if it is not known from here."""
    mounts: tuple[str, ...] = ()
    """Paths under these are the cluster's own."""
    endpoint: str | None = None
    """Of the S3 server, if it is not Amazon's."""

    def sees(self, location: str) -> bool:
        """A name on the Hub is neither a URI nor an absolute path."""
        path = Path(location)
        return is_uri(location) or not path.is_absolute() or any(map(path.is_relative_to, self.mounts))

    def out_of_reach(self) -> str | None:
        """Why this machine must not take `storage` for the cluster's."""
        if self.storage is None:
            return "the cluster's storage is not known here. Set `storage` or AIOS_STORAGE to its URI"
        if self.storage.startswith("s3://") and self.endpoint and not os.environ.get("AWS_ENDPOINT_URL"):
            return (
                f"the cluster's {self.storage} is on {self.endpoint}, not Amazon's. Set AWS_ENDPOINT_URL to "
                "that server as this machine reaches it, with its keys"
            )
        mount = next((mount for mount in self.mounts if Path(self.storage).is_relative_to(mount)), None)
        if mount and not Path(mount).is_dir():
            return (
                f"the cluster's storage is a volume at {mount}, which this machine does not have. Work in a "
                "pod that mounts it, or copy files onto it (`kubectl cp`) and name their paths there"
            )
        return None


class Jobs(Protocol):
    """The jobs of one namespace, or of one Ray head."""

    where: str
    options: str
    """What `aios jobs` needs on its command line to find them."""

    def create(self, manifest: dict[str, Any]) -> None: ...

    def all(self) -> list[Status]:
        """The oldest first."""

    def status(self, name: str) -> Status | None: ...

    def pending_reasons(self, name: str) -> list[str]:
        """What keeps the job, or some of its nodes, from starting."""

    def log(self, name: str) -> Callable[[], list[str]]:
        """A function that returns the lines that it has not returned before."""

    def cancel(self, name: str) -> None: ...

    def site(self, storage: str | None) -> Site:
        """With `storage`, or else the cluster's own."""
