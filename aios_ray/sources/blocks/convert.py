"""From raw files to the lines of blocks, in this process or in tasks."""

import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from aios_ray import console
from aios_ray.sources import formats
from aios_ray.sources.blocks.info import WORK
from aios_ray.sources.files import NotOnThisNode
from aios_ray.sources.formats import block_lines, lines
from aios_ray.sources.pieces import Part, Piece
from aios_ray.sources.samples import Bad
from aios_ray.storage import Changed, Directory, open_storage
from aios_ray.tasks import TaskRunner

SHOWN_BAD = 3
_CHUNK_BYTES = 1 << 20
_BULK_BYTES = 64 << 10


@dataclass
class PartCounts:
    """The counts from converting one part. `units` are its lines, rows or records, blank ones too."""

    samples: int = 0
    units: int = 0
    dropped: int = 0
    unreadable: int = 0
    first_bad: list[tuple[int, Bad]] = field(default_factory=list)


def convert(
    pieces: Sequence[Piece], ascii_only: bool, location: str, runner: TaskRunner
) -> Iterator[bytes | tuple[Part, PartCounts]]:
    """Yield the blocks' lines in order, in chunks of bytes, and after each part's lines its counts.

    Tasks hand their lines over through files in the work folder of `location`.
    """
    done = 0
    seconds = sum(_estimate_seconds(part) for piece in pieces for part in piece.parts)
    if len(pieces) > 1 and not runner.runs_in_process(len(pieces), seconds, "blocks"):
        finished: dict[int, tuple[str, list[PartCounts]]] = {}
        try:
            for position, result in runner.run(
                partial(_spool, location, ascii_only), pieces, seconds, "blocks"
            ):
                finished[position] = result
                while done in finished:
                    key, part_counts = finished.pop(done)
                    yield from _unspool(location, key)
                    yield from zip(pieces[done].parts, part_counts, strict=True)
                    done += 1
        except (NotOnThisNode, Changed):
            console.note("The cluster's nodes do not see the same files, so the blocks are made here.")
    for piece in pieces[done:]:
        for part in piece.parts:
            counts = PartCounts()
            yield from _chunks(part, ascii_only, counts)
            yield part, counts


def block_lines_of(part: Part, ascii_only: bool, counts: PartCounts) -> Iterator[tuple[int, str]]:
    """Yield each line of a block that the part gives, with its place in the part. Count into `counts`."""
    is_table = part.unit == "row"
    for counts.units, item in formats.items(part):
        if item is None:
            continue
        line = block_lines.write(_without_bytes(item) if is_table else item)
        if isinstance(item, Bad):
            counts.unreadable += 1
            if len(counts.first_bad) < SHOWN_BAD:
                counts.first_bad.append((counts.units, item))
        elif ascii_only and not line.isascii():
            counts.dropped += 1
            continue
        counts.samples += 1
        yield counts.units, line


def _estimate_seconds(part: Part) -> float:
    """Estimate the seconds that one core takes to convert the part."""
    return part.size / (150e6 if part.file.format == "text" else 25e6)


def _chunks(part: Part, ascii_only: bool, counts: PartCounts) -> Iterator[bytes]:
    in_bulk = part.file.format == "text" and part.file.size >= _BULK_BYTES
    with formats.locating_errors(part):
        yield from (_text_chunks if in_bulk else _item_chunks)(part, ascii_only, counts)


def _item_chunks(part: Part, ascii_only: bool, counts: PartCounts) -> Iterator[bytes]:
    chunk = bytearray()
    for _, line in block_lines_of(part, ascii_only, counts):
        chunk += f"{line}\n".encode()
        if len(chunk) > _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def _text_chunks(part: Part, ascii_only: bool, counts: PartCounts) -> Iterator[bytes]:
    """Yield for a text file the same bytes as `_item_chunks`, many times faster."""
    from aios_ray.sources.blocks import texts

    before, data = 0, b""
    for before, data in lines.byte_batches(part, lines.chunks_of(part)):
        found = texts.stripped(data, before)
        kept = texts.only_ascii(found) if ascii_only else found
        counts.samples += len(kept)
        counts.dropped += len(found) - len(kept)
        yield texts.joined(kept)
    counts.units = before + lines.count(data)


def _without_bytes(value: Any) -> Any:
    """Replace bytes by their length. JSON would spell them in base64, which could pass for a text."""
    if isinstance(value, dict):
        return {key: _without_bytes(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_bytes(item) for item in value]
    return {"bytes": len(value)} if isinstance(value, bytes) else value


def _spool(location: str, ascii_only: bool, piece: Piece) -> tuple[str, list[PartCounts]]:
    """Convert a piece into a file in the work folder, as a task. Return its key and each part's counts."""
    storage, key = open_storage(location), f"{WORK}/{uuid.uuid4().hex}"
    part_counts = [PartCounts() for _ in piece.parts]

    def fill(file: BinaryIO) -> None:
        for part, counts in zip(piece.parts, part_counts, strict=True):
            file.writelines(_chunks(part, ascii_only, counts))

    if isinstance(storage, Directory):
        # Not `put`, which would make the folder on a node that lacks it, and wait for the disk.
        try:
            with (storage.root / key).open("wb") as file:
                fill(file)
        except (FileNotFoundError, PermissionError) as error:
            raise NotOnThisNode(f"This node cannot write in {location}.") from error
    else:
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, "lines").open("wb") as file:
                fill(file)
            storage.put(key, Path(folder, "lines"))
    return key, part_counts


def _unspool(location: str, key: str) -> Iterator[bytes]:
    """Yield the content of a task's file, then delete the file."""
    storage = open_storage(location)
    entry = storage.head(key)
    if entry is None:
        raise NotOnThisNode(f"A node wrote to another {location} than this one.")
    for start in range(0, entry.size, 8 * _CHUNK_BYTES):
        yield storage.get_range(key, start, min(start + 8 * _CHUNK_BYTES, entry.size))
    if isinstance(storage, Directory):
        with suppress(OSError):
            (storage.root / key).unlink()
    else:
        storage.delete([key])
