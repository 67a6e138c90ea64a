"""Reading the samples of a piece."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from aios_ray import console
from aios_ray.errors import AiosError
from aios_ray.job.source import COLUMN_SYNONYMS, NO_COLUMN, Source
from aios_ray.sources import formats, names
from aios_ray.sources.blocks.origin import trace
from aios_ray.sources.faults import Fault
from aios_ray.sources.formats.records import Record
from aios_ray.sources.pieces import Part, Piece
from aios_ray.sources.samples import Bad, Sample
from aios_ray.sources.shapes import OPTIONAL_PARTS, UNKNOWN_SHAPE, Shapes, listed

READER = 1
"""Raise it with any change that can make the same bytes give other samples."""

_UNKNOWN_RECORDS = 100
"""A piece that starts with this many records of no known shape needs `columns`; fewer are bad samples."""
_PEEKED_RECORDS = 1000


def reader_options(source: Source) -> dict[str, Any]:
    """All that decides, apart from the piece, which samples it gives."""
    columns = {COLUMN_SYNONYMS.get(part, part): column for part, column in source.columns.items()}
    return {"reader": READER, "columns": dict(sorted(columns.items()))}


class PieceReader:
    """Yields `(index of the part, place in the part, sample)`. Places count from 1."""

    def __init__(self, piece: Piece, options: dict[str, Any]) -> None:
        self.units: list[int] = []
        """How many lines, rows or records each part has, once it has been read."""
        self._piece = piece
        self._shapes = Shapes(options["columns"])

    def __iter__(self) -> Iterator[tuple[int, int, Sample]]:
        self.units = []
        to_sample = self._shapes.sample
        unknown: list[tuple[Part, int, Record]] = []
        understood = False
        for index, part in enumerate(self._piece.parts):
            place = 0
            with formats.explained(part, trace):
                for place, item in formats.items(part):
                    if item is None:
                        continue
                    try:
                        sample = to_sample(item) if isinstance(item, dict) else item
                    except Fault as fault:
                        fault.place = place
                        raise
                    if not understood:
                        understood = not isinstance(sample, Bad)
                        if isinstance(item, dict) and isinstance(sample, Bad):
                            understood = sample.reason != UNKNOWN_SHAPE
                            unknown.append((part, place, item if not unknown else {}))
                        if not understood and len(unknown) == _UNKNOWN_RECORDS:
                            self._ask_for_columns(*unknown[0])
                    yield index, place, sample
            self.units.append(place)
        # The short end of a file or of a run of blocks says nothing about the whole.
        first = self._piece.parts[0]
        is_end = first.continues or names.block_number(first.name)
        if unknown and not understood and not is_end:
            self._ask_for_columns(*unknown[0])

    def _ask_for_columns(self, part: Part, place: int, record: Record) -> None:
        with formats.explained(part, trace):
            raise Fault(self._shapes.advice(record), place)


def read_records(piece: Piece) -> Iterator[Record | None]:
    """The record behind each sample of `PieceReader`; `{"text": ...}` for a text, None if unreadable."""
    for part in piece.parts:
        with formats.explained(part, trace):
            for _, item in formats.items(part, float):
                if item is not None:
                    yield None if isinstance(item, Bad) else {"text": item} if isinstance(item, str) else item


def first_columns(piece: Piece) -> tuple[str, ...]:
    """Those of the piece's first records."""
    records = islice(read_records(piece), _PEEKED_RECORDS)
    return tuple(dict.fromkeys(name for record in records for name in record or ()))


def warn_of_absent_columns(source: Source, first_piece: Piece) -> None:
    """A record may lack an optional part, so a misspelt column would leave it out of all of them unseen."""
    named = {name for part, name in source.columns.items() if part in OPTIONAL_PARTS} - {NO_COLUMN}
    with suppress(AiosError):  # Reading for real reports it.
        if named and (found := first_columns(first_piece)) and (absent := named.difference(found)):
            console.warn(
                f"`columns` names {listed(tuple(sorted(absent)))}, which the first records of {source.path} "
                f"lack. They have {listed(found)}. Unless later records have it, correct the name."
            )
