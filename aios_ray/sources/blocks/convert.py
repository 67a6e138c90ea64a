"""From raw files to the lines of blocks, here or on a cluster."""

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
from aios_ray.sources.files import Unseen
from aios_ray.sources.formats import block_lines, lines
from aios_ray.sources.pieces import Part, Piece
from aios_ray.sources.samples import Bad
from aios_ray.storage import Changed, Directory, open_storage
from aios_ray.tasks import TaskRunner

SHOWN_BAD = 3
_RUN_BYTES = 1 << 20
_BULK_BYTES = 64 << 10


@dataclass
class Tally:
    """What one part gave."""

    samples: int = 0
    units: int = 0
    dropped: int = 0
    unreadable: int = 0
    first_bad: list[tuple[int, Bad]] = field(default_factory=list)


def convert(
    pieces: Sequence[Piece], ascii_only: bool, location: str, runner: TaskRunner
) -> Iterator[bytes | tuple[Part, Tally]]:
    """The lines in order, in runs of bytes, and after each part's lines its tally.

    Tasks hand their lines over through files in the work folder of `location`.
    """
    done = 0
    seconds = sum(_seconds(part) for piece in pieces for part in piece.parts)
    if len(pieces) > 1 and not runner.runs_in_process(len(pieces), seconds, "blocks"):
        finished: dict[int, tuple[str, list[Tally]]] = {}
        try:
            for position, result in runner.run(
                partial(_spool, location, ascii_only), pieces, seconds, "blocks"
            ):
                finished[position] = result
                while done in finished:
                    key, tallies = finished.pop(done)
                    yield from _unspool(location, key)
                    yield from zip(pieces[done].parts, tallies, strict=True)
                    done += 1
        except (Unseen, Changed):
            console.note("The cluster's nodes do not see the same files, so the blocks are made here.")
    for piece in pieces[done:]:
        for part in piece.parts:
            tally = Tally()
            yield from _runs(part, ascii_only, tally)
            yield part, tally


def block_lines_of(part: Part, ascii_only: bool, tally: Tally) -> Iterator[tuple[int, str]]:
    """Each line that the part gives, with its place in the part."""
    is_table = part.unit == "row"
    for tally.units, item in formats.items(part):
        if item is None:
            continue
        line = block_lines.write(_without_bytes(item) if is_table else item)
        if isinstance(item, Bad):
            tally.unreadable += 1
            if len(tally.first_bad) < SHOWN_BAD:
                tally.first_bad.append((tally.units, item))
        elif ascii_only and not line.isascii():
            tally.dropped += 1
            continue
        tally.samples += 1
        yield tally.units, line


def _seconds(part: Part) -> float:
    return part.size / (150e6 if part.file.format == "text" else 25e6)


def _runs(part: Part, ascii_only: bool, tally: Tally) -> Iterator[bytes]:
    in_bulk = part.file.format == "text" and part.file.size >= _BULK_BYTES
    with formats.explained(part):
        yield from (_text_runs if in_bulk else _item_runs)(part, ascii_only, tally)


def _item_runs(part: Part, ascii_only: bool, tally: Tally) -> Iterator[bytes]:
    run = bytearray()
    for _, line in block_lines_of(part, ascii_only, tally):
        run += f"{line}\n".encode()
        if len(run) > _RUN_BYTES:
            yield bytes(run)
            run.clear()
    yield bytes(run)


def _text_runs(part: Part, ascii_only: bool, tally: Tally) -> Iterator[bytes]:
    """The same as `_item_runs` gives, many times faster."""
    from aios_ray.sources.blocks import texts

    before, data = 0, b""
    for before, data in lines.byte_batches(part, lines.chunks_of(part)):
        found = texts.stripped(data, before)
        kept = texts.only_ascii(found) if ascii_only else found
        tally.samples += len(kept)
        tally.dropped += len(found) - len(kept)
        yield texts.joined(kept)
    tally.units = before + lines.count(data)


def _without_bytes(value: Any) -> Any:
    """JSON would spell bytes in base64, which could then pass for a text."""
    if isinstance(value, dict):
        return {key: _without_bytes(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_bytes(item) for item in value]
    return {"bytes": len(value)} if isinstance(value, bytes) else value


def _spool(location: str, ascii_only: bool, piece: Piece) -> tuple[str, list[Tally]]:
    storage, key = open_storage(location), f"{WORK}/{uuid.uuid4().hex}"
    tallies = [Tally() for _ in piece.parts]

    def fill(file: BinaryIO) -> None:
        for part, tally in zip(piece.parts, tallies, strict=True):
            file.writelines(_runs(part, ascii_only, tally))

    if isinstance(storage, Directory):
        # Not `put`, which would make the folder on a node that lacks it, and wait for the disk.
        try:
            with (storage.root / key).open("wb") as file:
                fill(file)
        except (FileNotFoundError, PermissionError) as error:
            raise Unseen(f"This node cannot write in {location}.") from error
    else:
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, "lines").open("wb") as file:
                fill(file)
            storage.put(key, Path(folder, "lines"))
    return key, tallies


def _unspool(location: str, key: str) -> Iterator[bytes]:
    storage = open_storage(location)
    entry = storage.head(key)
    if entry is None:
        raise Unseen(f"A node wrote to another {location} than this one.")
    for start in range(0, entry.size, 8 * _RUN_BYTES):
        yield storage.get_range(key, start, min(start + 8 * _RUN_BYTES, entry.size))
    if isinstance(storage, Directory):
        with suppress(OSError):
            (storage.root / key).unlink()
    else:
        storage.delete([key])
