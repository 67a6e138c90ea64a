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
            return lines.numbered(part)
        case "csv" | "tsv":
            return delimited.rows(part)
        case "parquet" | "arrow":
            from aios_ray.sources.formats import tables

            return tables.rows(part)
    return _json(part, number)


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


def _json(part: Part, number: type) -> Items:
    parse: Callable[[str, type], Item] = block_lines.read if part.file.format == "block" else records.parse
    texts: Iterator[tuple[int, str | None]] = lines.numbered(part)
    if part.file.format != "block" and not part.continues:
        head = next(streams.chunks(part.file, 0, 1), b"")
        if documents.is_document(head):
            if not part.is_whole:
                raise Fault("it is one JSON document, not JSON Lines. Set `format: json`, or name it .json.")
            parse, texts = _element, enumerate(documents.elements(part.file), 1)
    for place, text in texts:
        try:
            yield place, None if text is None else parse(text, number)
        except Fault as fault:
            fault.place = place
            raise


def _element(text: str, number: type) -> Item:
    """In an array, a string is a text."""
    return records.parse(f'{{"text":{text}}}' if text.startswith('"') else text, number)
