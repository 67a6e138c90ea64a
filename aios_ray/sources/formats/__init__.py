"""From the bytes of a part to its records and texts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain

from aios_ray.errors import AiosError
from aios_ray.sources.faults import Fault
from aios_ray.sources.formats import block_lines, delimited, documents, lines, records
from aios_ray.sources.formats.records import Record, Written
from aios_ray.sources.pieces import Part
from aios_ray.sources.samples import Bad

Item = Record | str | Bad
Items = Iterator[tuple[int, Item | None]]
"""Each item with its place in the part. None is no item: it only says that the part goes on to there."""


def items(part: Part, number: type = Written) -> Items:
    """`number` is the type for JSON numbers with a fraction. Raises `Fault`; see `explained`."""
    match part.file.format:
        case "text":
            return lines.texts(part)
        case "csv" | "tsv":
            return delimited.rows(part)
        case "parquet" | "arrow":
            from aios_ray.sources.formats import tables

            return tables.rows(part)
        case "block":
            return _json_lines(part, lines.chunks_of(part), number)
    return _json(part, number)


@contextmanager
def explained(part: Part, trace: Callable[[str, str, int], str | None] | None = None) -> Iterator[None]:
    """Turn a `Fault` into a message that names the file and the place in the whole file.

    `trace` may know a better place, given the file's name, its identity and that place.
    """
    try:
        yield
    except Fault as fault:
        where = part.name
        if fault.place:
            place = _units_before(part) + fault.place
            origin = trace(part.name, part.identity, place) if trace else None
            where = origin or f"{part.name}, {fault.unit or part.unit} {place}"
        raise AiosError(f"{where}: {fault.problem}") from fault


def _units_before(part: Part) -> int:
    if part.continues and part.file.format == "parquet":
        from aios_ray.sources.formats import tables

        return tables.rows_before(part)
    return lines.lines_before(part)


def _json(part: Part, number: type) -> Items:
    chunks = lines.chunks_of(part)
    head = next(chunks, b"")
    chunks = chain([head], chunks)
    if part.continues or not documents.is_document(head):
        return _json_lines(part, chunks, number)
    if not part.is_whole:
        raise Fault("it is one JSON document, not JSON Lines. Set `format: json`, or name it .json.")
    elements = enumerate(documents.elements(chunks), 1)
    return ((place, _at(place, _element, text, number)) for place, text in elements)


def _json_lines(part: Part, chunks: Iterator[bytes], number: type) -> Items:
    """The hot path. A line that is a well-formed record is parsed straight from its bytes."""
    strict = records.STRICT[number]
    parse: Callable[[str, type], Item] = block_lines.read if part.file.format == "block" else records.parse
    before, data = 0, b""
    for before, data in lines.byte_batches(part, chunks):
        for place, line in enumerate(() if data.isspace() else data.split(b"\n"), before + 1):
            try:
                record = strict(line) if line.startswith(b"{") else None
            except (ValueError, RecursionError):
                record = None
            if record and block_lines.UNREADABLE not in record:
                yield place, record
            elif text := lines.decode(line, place - 1).lstrip("\ufeff").strip():
                yield place, _at(place, parse, text, number)
    yield before + data.count(b"\n"), None


def _at(place: int, parse: Callable[[str, type], Item], text: str, number: type) -> Item:
    try:
        return parse(text, number)
    except Fault as fault:
        fault.place = place
        raise


def _element(text: str, number: type) -> Item:
    """In an array, a string is a text."""
    return records.parse(f'{{"text":{text}}}' if text.startswith('"') else text, number)
