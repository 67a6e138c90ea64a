"""Where checkpoints lie, and which of them count.

Every tensor is cut along its first dimension into one slice for each worker, whatever the strategy. A file
holds one worker's slices of one group of tensors, as safetensors. The marker is written last.
"""

import msgspec
import xxhash

from aios_ray.runs.run import DamagedRecord, Run
from aios_ray.storage import Missing

FOLDER = "checkpoints"
MARKER = "checkpoint.json"


class Marker(msgspec.Struct, frozen=True):
    step: int
    """The position in the schedule and in the plan. With the seed, it is also all of the random state."""
    seed: int
    attempt: str
    workers: int
    precision: str
    groups: list[dict[str, list[int]]]
    """The name and whole shape of each tensor in each group."""
    checksums: list[list[int]]
    """For each worker, of its file of each group."""
    seal: int = 0
    """The checksum of all the above."""

    def sealed(self) -> "Marker":
        body = msgspec.json.encode(msgspec.structs.replace(self, seal=0))
        return msgspec.structs.replace(self, seal=checksum(body))


def checksum(data: bytes) -> int:
    """53 bits, so that every JSON reader keeps it whole."""
    return xxhash.xxh3_64_intdigest(data) >> 11


def rows_of(rank: int, workers: int, rows: int) -> range:
    """A worker's slice of a tensor. This is `torch.chunk`'s rule, which FSDP follows too."""
    each = -(-rows // workers)
    return range(min(rank * each, rows), min((rank + 1) * each, rows))


def file_name(step: int, attempt: str, rank: int, group: int) -> str:
    """Each attempt has names of its own, so a worker that outlives its attempt spoils nothing."""
    return f"{FOLDER}/{step}/{attempt}-{rank}-{group}.safetensors"


def read_file(run: Run, marker: Marker, rank: int, group: int) -> bytes:
    name = file_name(marker.step, marker.attempt, rank, group)
    try:
        data = run.storage.get(run.key(name))
    except Missing:
        raise DamagedRecord(f"{run.url(name)} is missing.") from None
    if checksum(data) != marker.checksums[rank][group]:
        raise DamagedRecord(f"{run.url(name)} does not match its checksum.")
    return data


def read_marker(run: Run, step: int) -> Marker:
    try:
        marker = run.read(_marker_name(step), Marker)
    except DamagedRecord:
        marker = None
    if marker is None or marker != marker.sealed() or marker.step != step:
        raise DamagedRecord(f"{run.url(_marker_name(step))} is not as it was written.")
    return marker


def kept_steps(run: Run) -> list[int]:
    """The steps whose checkpoint has a marker, oldest first."""
    return [step for step in _begun_steps(run) if run.storage.head(run.key(_marker_name(step)))]


def commit(run: Run, marker: Marker, keep: int) -> None:
    """Make a checkpoint count, and only then remove those that it replaces."""
    run.write(_marker_name(marker.step), marker.sealed())
    kept = kept_steps(run)[-keep:]
    _remove(run, [step for step in _begun_steps(run) if step < marker.step and step not in kept])


def discard_after(run: Run, step: int) -> None:
    """Remove what is unfinished or damaged beyond the step that the run goes on from."""
    _remove(run, [later for later in _begun_steps(run) if later > step])


def _remove(run: Run, steps: list[int]) -> None:
    for step in steps:
        run.storage.delete([run.key(_marker_name(step))])
        run.storage.delete_folder(run.key(f"{FOLDER}/{step}"))


def _begun_steps(run: Run) -> list[int]:
    return sorted(int(name) for name in run.storage.folders(run.key(FOLDER)) if name.isdecimal())


def _marker_name(step: int) -> str:
    return f"{FOLDER}/{step}/{MARKER}"
