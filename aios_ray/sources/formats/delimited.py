"""CSV and TSV. Every cell is text, exactly as written."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain

from aios_ray.sources.formats import lines
from aios_ray.sources.formats.records import Record
from aios_ray.sources.pieces import Part
from aios_ray.sources.read_errors import MAX_RECORD_BYTES, ReadError, too_large
from aios_ray.sources.samples import Bad

_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;"}
"""The delimiters that a file of each format may use. The first is the format's own."""
_QUOTES = re.compile(r'"[^"]*"|["\']')
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')


def rows(part: Part) -> Iterator[tuple[int, Record | Bad | None]]:
    """Yield each row that is not empty, with the line on which it starts; at last the number of lines."""
    header: list[str] = []
    place = 0
    for place, cells in _cells(part):
        if isinstance(cells, Bad):
            yield place, cells
        elif not any(map(str.strip, cells)):
            continue
        elif not header:
            header = _header(cells, place)
        elif any(cells[len(header) :]) or any(header[len(cells) :]):
            yield place, Bad("wrong number of cells", f"{len(cells)} cells under the header {header!s:.80}")
        elif [cell.strip() for cell in cells] != header:  # Joined files repeat it.
            yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    yield place, None


def _header(cells: list[str], place: int) -> list[str]:
    names = [cell.strip() for cell in cells]
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise ReadError(f"the header has two columns named {name[:40]!r}. Rename one.", place)
        seen.add(name)
    return names


def _delimiter_of(header: str, delimiters: str, place: int) -> str:
    """Return which of `delimiters` separates the header's names.

    `csv.Sniffer` is misled by prose and takes apostrophes for quotes. So it sees only the header, without
    quotes and quoted names, and its answer counts only if no other delimiter fits the header as well.
    """
    unquoted = _QUOTES.sub("x", header)
    sniffer = csv.Sniffer()
    sniffer.preferred = []  # Or one comma in a column's name would outweigh any number of semicolons.
    try:
        delimiter = sniffer.sniff(unquoted, delimiters).delimiter
    except csv.Error:  # One column.
        return delimiters[0]
    for other in delimiters.replace(delimiter, ""):
        if unquoted.count(other) >= unquoted.count(delimiter):
            raise ReadError(
                f"the header could be separated by {other!r} or by {delimiter!r}. Put the name of the "
                'column that holds one of them in quotes, as in "price, net".',
                place,
            )
    return delimiter


def _cells(part: Part) -> Iterator[tuple[int, list[str] | Bad]]:
    """Yield the cells of each row with the line on which it starts, and at last the number of lines."""
    texts = (text for _, text in lines.batches(part, keep_ends=True))
    source = chain.from_iterable(io.StringIO(text, newline="") for text in texts)
    place, first = next(((n, line) for n, line in enumerate(source, 1) if line.strip()), (0, ""))
    if hint := _EXCEL_HINT.fullmatch(first):
        delimiter, first = hint[1], "\n"
    else:
        delimiter = _delimiter_of(first, _DELIMITERS[part.file.format], place)
    # Spaces in a cell are its own, unless the header has one after every delimiter.
    is_padded = first.count(delimiter) == first.count(f"{delimiter} ") > 0
    taken: list[str] = []
    is_at_end = False

    def feed() -> Iterator[str]:
        nonlocal is_at_end
        size = 0
        for line in chain([first], source):
            size = size + len(line) if taken else len(line)
            if size > MAX_RECORD_BYTES:
                raise too_large(place)
            taken.append(line)
            yield line
        is_at_end = True

    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    reader = csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=is_padded)
    while True:
        try:
            yield place, next(reader)
        except StopIteration:
            yield max(place - 1, 0), []
            return
        except csv.Error:
            if len(taken) > 1 or is_at_end:
                raise ReadError(
                    "a quote opens a cell and is not closed properly, so the rows after it cannot be told "
                    'apart. Close it, and write a quote inside a cell as "".',
                    place,
                ) from None
            # Many programs write TSV with no quoting at all.
            literal = taken[0].rstrip("\r\n").split("\t")
            yield place, literal if delimiter == "\t" else Bad("invalid CSV", "text follows a closing quote")
        place += len(taken)
        taken.clear()
