"""From the bytes of a part to its records and texts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from aios_ray.errors import AiosError
from aios_ray.sources.faults import Fault
from aios_ray.sources.formats import block_lines, delimited, documents, lines, records, streams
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
        case "json" | "jsonl" if _is_document(part):
            elements = enumerate(documents.elements(part.file), 1)
            return ((place, _at(place, _element, text, number)) for place, text in elements)
    return _json_lines(part, number)


@contextmanager
def explained(part: Part) -> Iterator[None]:
    """Turn a `Fault` into a message that names the file and the place in the whole file."""
    try:
        yield
    except Fault as fault:
        place = f", {fault.unit or part.unit} {_units_before(part) + fault.place}" if fault.place else ""
        raise AiosError(f"{part.name}{place}: {fault.problem}") from fault


def _units_before(part: Part) -> int:
    if part.continues and part.file.format == "parquet":
        from aios_ray.sources.formats import tables

        return tables.rows_before(part)
    return lines.lines_before(part)


def _is_document(part: Part) -> bool:
    if part.continues or not documents.is_document(next(streams.chunks(part.file, 0, 1), b"")):
        return False
    if not part.is_whole:
        raise Fault("it is one JSON document, not JSON Lines. Set `format: json`, or name it .json.")
    return True


def _json_lines(part: Part, number: type) -> Items:
    """The hot path. A line that is a well-formed record is parsed straight from its bytes."""
    strict = records.STRICT[number]
    parse: Callable[[str, type], Item] = block_lines.read if part.file.format == "block" else records.parse
    before, data = 0, b""
    for before, data in lines.byte_batches(part):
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
