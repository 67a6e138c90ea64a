"""JSON Lines, JSON documents and blocks."""

from collections.abc import Callable, Iterator
from itertools import chain

from aios_ray.sources.formats import block_lines, documents, lines, records
from aios_ray.sources.formats.records import Item, Items
from aios_ray.sources.pieces import Part
from aios_ray.sources.read_errors import ReadError


def items(part: Part, number: type) -> Items:
    """Yield the part's records. The content, not the name, says whether they are lines or one document."""
    chunks = lines.chunks_of(part)
    if part.file.format == "block":
        return _json_lines(part, chunks, number)
    head = next(chunks, b"")
    chunks = chain([head], chunks)
    if part.continues or not documents.is_document(head):
        return _json_lines(part, chunks, number)
    if not part.is_whole:
        raise ReadError("it is one JSON document, not JSON Lines. Set `format: json`, or name it .json.")
    elements = enumerate(documents.elements(chunks), 1)
    return ((place, _parse_at(place, _parse_element, text, number)) for place, text in elements)


def _json_lines(part: Part, chunks: Iterator[bytes], number: type) -> Items:
    """Yield the record on each line. This is the hot path: a well-formed one is parsed from its bytes."""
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
                yield place, _parse_at(place, parse, text, number)
    yield before + data.count(b"\n"), None


def _parse_at(place: int, parse: Callable[[str, type], Item], text: str, number: type) -> Item:
    try:
        return parse(text, number)
    except ReadError as error:
        error.place = place
        raise


def _parse_element(text: str, number: type) -> Item:
    """Parse one element of a JSON array, where a string is a text."""
    return records.parse(f'{{"text":{text}}}' if text.startswith('"') else text, number)
