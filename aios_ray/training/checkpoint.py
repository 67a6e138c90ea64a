"""Saving the training state in the background, and reading it back on any number of workers."""

import math
import threading
from collections.abc import Callable, Iterator
from functools import lru_cache

import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from aios_ray.errors import AiosError
from aios_ray.runs import checkpoints
from aios_ray.runs.assignment import Assignment
from aios_ray.runs.checkpoints import Marker, rows_of
from aios_ray.runs.run import DamagedRecord, Run
from aios_ray.training.group import Group
from aios_ray.training.mesh import local

FILE_BYTES = 128 << 20

Tensors = dict[str, torch.Tensor]


class Saver:
    """`save` holds up training only to copy this worker's slices to the CPU. One save runs at a time."""

    def __init__(
        self,
        assignment: Assignment,
        group: Group,
        state: Tensors,
        precision: str,
        before_commit: Callable[[], None],
    ) -> None:
        self._assignment, self._group, self._state = assignment, group, state
        self._precision, self._before_commit = precision, before_commit
        self._upload: threading.Thread | None = None
        self._failure: Exception | None = None

    def save(self, step: int) -> None:
        self.wait()
        state, group = self._state, self._group
        slices = {name: _own_slice(tensor, group).to("cpu", copy=True) for name, tensor in state.items()}
        groups = list(_in_groups(state, group.size))
        self._upload = threading.Thread(target=self._store, args=(step, groups, slices), daemon=True)
        self._upload.start()

    def wait(self) -> None:
        if self._upload:
            self._upload.join()
        self.check()

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def _store(self, step: int, groups: list[dict[str, list[int]]], slices: Tensors) -> None:
        run, attempt = self._assignment.run, self._assignment.attempt
        group, train = self._group, self._assignment.job.train
        try:
            own = torch.zeros(len(groups), dtype=torch.int64)
            for number, names in enumerate(groups):
                data = safetensors.torch.save({name: slices.pop(name).contiguous() for name in names})
                run.storage.put(run.key(checkpoints.file_name(step, attempt, group.rank, number)), data)
                own[number] = checkpoints.checksum(data)
            sums = [torch.empty_like(own) for _ in range(group.size)]
            dist.all_gather(sums, own, group=group.background)
            if group.rank == 0:
                self._before_commit()
                self._assignment.check_writer()
                precision, checksums = self._precision, torch.stack(sums).tolist()
                marker = Marker(step, train.seed, attempt, group.size, precision, groups, checksums)
                checkpoints.commit(run, marker, train.keep_checkpoints)
        except Exception as error:
            self._failure = error


class Reader:
    """Any rows of any tensor of a checkpoint. Each file is read once if tensors are asked for in order."""

    def __init__(self, run: Run, step: int) -> None:
        self.marker = marker = checkpoints.read_marker(run, step)
        self.shapes = {name: shape for group in marker.groups for name, shape in group.items()}
        self._group_of = {name: number for number, group in enumerate(marker.groups) for name in group}
        self._file = lru_cache(marker.workers)(
            lambda rank, group: safetensors.torch.load(checkpoints.read_file(run, marker, rank, group))
        )

    def rows(self, name: str, wanted: range) -> torch.Tensor:
        count, *rest = self.shapes[name] or [1]
        parts = [torch.empty(0, *rest)]
        for rank in range(self.marker.workers):
            held = rows_of(rank, self.marker.workers, count)
            start, stop = max(wanted.start, held.start), min(wanted.stop, held.stop)
            if start < stop:
                parts.append(
                    self._file(rank, self._group_of[name])[name][start - held.start : stop - held.start]
                )
        return torch.cat(parts)

    def weight(self, name: str) -> torch.Tensor:
        shape = self.shapes[f"weight/{name}"]
        return self.rows(f"weight/{name}", range(shape[0] if shape else 1)).reshape(shape)


def resume(run: Run, group: Group, state: Tensors, note: Callable[[str], None]) -> int:
    """Load the newest sound checkpoint, and return its step; 0 if there is none."""
    for step in reversed(group.gathered(checkpoints.kept_steps(run) if group.rank == 0 else [])[0]):
        slices, damage = {}, None
        try:
            slices = _read_slices(run, step, state, group)
        except DamagedRecord as error:
            damage = str(error)
        # Nothing is overwritten until every worker has found its part sound.
        if damage := next(filter(None, group.gathered(damage)), None):
            note(f"Warning: the checkpoint of step {step} is damaged, and is skipped: {damage}")
            continue
        for name, tensor in state.items():
            _overwrite(tensor, slices.pop(name), group)
        return step
    return 0


def _in_groups(state: Tensors, workers: int) -> Iterator[dict[str, list[int]]]:
    group: dict[str, list[int]] = {}
    size = 0
    for name, tensor in state.items():
        each = math.prod(tensor.shape) * tensor.element_size() // workers
        if group and size + each > FILE_BYTES:
            yield group
            group, size = {}, 0
        group[name] = list(tensor.shape)
        size += each
    yield group


def _own_rows(tensor: torch.Tensor, group: Group) -> range:
    return rows_of(group.rank, group.size, tensor.shape[0] if tensor.ndim else 1)


def _own_slice(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    rows = _own_rows(tensor, group)
    held = torch.atleast_1d(local(tensor))
    return held if isinstance(tensor, DTensor) else held[rows.start : rows.stop]


def _read_slices(run: Run, step: int, state: Tensors, group: Group) -> Tensors:
    reader = Reader(run, step)
    if reader.shapes != {name: list(tensor.shape) for name, tensor in state.items()}:
        raise AiosError(
            f"The checkpoint of step {step} has other tensors than this model. Use the library versions "
            f"that `aios runs show {run.name}` lists, or add --restart."
        )
    return {name: reader.rows(name, _own_rows(state[name], group)) for name in reader.shapes}


def _overwrite(tensor: torch.Tensor, rows: torch.Tensor, group: Group) -> None:
    """Under DDP too, each worker reads only its slice; the others' come over the faster network."""
    local(tensor).zero_()
    own = _own_slice(tensor, group)
    own.copy_(rows.reshape(own.shape))
    if not isinstance(tensor, DTensor):
        dist.all_reduce(local(tensor))
