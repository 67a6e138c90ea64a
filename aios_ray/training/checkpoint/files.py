"""Safetensors files as views of one host buffer.

The safetensors library copies every tensor on its way into a file and out of it. Here the device copies
straight into the bytes that are stored, and out of the bytes that were read.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec
import torch

from aios_ray.runs.checkpoints import Slice
from aios_ray.training.checkpoint.shards import LocalShard, Tensors

FILE_BYTES = 128 << 20
"""The most that a file holds, unless one row is larger. Torch rounds pinned memory up to a power of two."""

_LENGTH_BYTES = 8
_ALIGNMENT = 64
_ENTRY_BYTES = 200
"""An upper bound on the bytes of a tensor's header entry, not counting its name."""

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class _HeaderEntry(msgspec.Struct):
    """A tensor in a header, under the names that safetensors gives its fields."""

    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class FileLayout:
    """Which slices one checkpoint file of a rank holds, and where. It is the same at every step."""

    slices: list[Slice]
    header: bytes
    size: int

    def allocate(self, pinned: bool) -> torch.Tensor:
        """Return a host buffer for the whole file, with the header in place."""
        buffer = torch.empty(self.size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        buffer.numpy().data[: len(self.header)] = self.header
        return buffer


def lay_out_files(names: Sequence[str], shards: Sequence[LocalShard]) -> Iterator[FileLayout]:
    """Fill files with the rows that this rank saves, in order. A tensor may go on in the next file."""
    slices: list[Slice] = []
    used = _LENGTH_BYTES + _ALIGNMENT
    for position, (name, shard) in enumerate(zip(names, shards, strict=True)):
        rows, row_bytes = shard.rows_to_save, _row_bytes(shard.tensor)
        entry_bytes = len(msgspec.json.encode(name)) + _ENTRY_BYTES
        while rows:
            fitting = (FILE_BYTES - used - entry_bytes) // max(row_bytes, 1)
            if fitting < 1 and slices:
                yield _layout(slices, names, shards)
                slices, used = [], _LENGTH_BYTES + _ALIGNMENT
                continue
            taken = rows[: max(fitting, 1)]
            slices.append(Slice(position, taken.start, taken.stop))
            used += entry_bytes + len(taken) * row_bytes
            rows = rows[len(taken) :]
    if slices:
        yield _layout(slices, names, shards)


def tensors_in(file: torch.Tensor) -> Tensors:
    """Return the tensors of a safetensors file as views of its bytes."""
    raw = file.numpy().data
    body = _LENGTH_BYTES + int.from_bytes(raw[:_LENGTH_BYTES], "little")
    tensors = {}
    for name, entry in msgspec.json.decode(raw[_LENGTH_BYTES:body], type=dict[str, _HeaderEntry]).items():
        start, stop = entry.data_offsets
        tensors[name] = file[body + start : body + stop].view(_DTYPES[entry.dtype]).view(entry.shape)
    return tensors


def as_tensor(data: bytes) -> torch.Tensor:
    """Return a view of a file's bytes, which must only be read."""
    with warnings.catch_warnings(action="ignore"):  # Torch has no read-only tensors, and says so.
        return torch.frombuffer(data, dtype=torch.uint8)


def _layout(slices: list[Slice], names: Sequence[str], shards: Sequence[LocalShard]) -> FileLayout:
    entries, offset = {}, 0
    # The format allows no gaps, so only the widest types first keeps every tensor aligned.
    for position, start, stop in sorted(
        slices, key=lambda stored_slice: -shards[stored_slice.tensor].tensor.dtype.itemsize
    ):
        tensor = shards[position].tensor
        end = offset + (stop - start) * _row_bytes(tensor)
        shape = [stop - start, *tensor.shape[1:]]
        entries[names[position]] = _HeaderEntry(_DTYPE_NAMES[tensor.dtype], shape, (offset, end))
        offset = end
    text = msgspec.json.encode(entries)
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return FileLayout(slices, header, len(header) + offset)


def _row_bytes(tensor: torch.Tensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.dtype.itemsize
