"""CSV and TSV. Every cell is text, exactly as written."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain

from aios_ray.sources.faults import MAX_RECORD_BYTES, Fault, too_large
from aios_ray.sources.formats import lines
from aios_ray.sources.formats.records import Record
from aios_ray.sources.pieces import Part
from aios_ray.sources.samples import Bad

_QUOTED = re.compile(r'"[^"]*"')
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')


def rows(part: Part) -> Iterator[tuple[int, Record | Bad | None]]:
    """Each row that is not empty, by the line on which it starts; at last the number of lines."""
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
            raise Fault(f"the header has two columns named {name[:40]!r}. Rename one.", place)
        seen.add(name)
    return names


def _cells(part: Part) -> Iterator[tuple[int, list[str] | Bad]]:
    texts = (text for _, text in lines.batches(part, keep_ends=True))
    source = chain.from_iterable(io.StringIO(text, newline="") for text in texts)
    place, first = next(((n, line) for n, line in enumerate(source, 1) if line.strip()), (0, ""))
    if hint := _EXCEL_HINT.fullmatch(first):
        delimiter, first = hint[1], "\n"
    else:
        delimiter = max("\t,;" if part.file.format == "tsv" else ",;\t|", key=_QUOTED.sub("", first).count)
    # Spaces in a cell are its own, unless the header shows that each separator is followed by one.
    is_spaced = first.count(delimiter) == first.count(f"{delimiter} ") > 0
    taken: list[str] = []

    def feed() -> Iterator[str]:
        size = 0
        for line in chain([first], source):
            size = size + len(line) if taken else len(line)
            if size > MAX_RECORD_BYTES:
                raise too_large(place)
            taken.append(line)
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    reader = csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    while True:
        try:
            yield place, next(reader)
        except StopIteration:
            yield max(place - 1, 0), []
            return
        except csv.Error as error:
            if len(taken) > 1 or "end of data" in str(error):
                raise Fault(
                    "a quote opens a cell and is not closed properly, so the rows after it cannot be told "
                    'apart. Close it, and write a quote inside a cell as "".',
                    place,
                ) from None
            # Many programs write TSV with no quoting at all.
            literal = taken[0].rstrip("\r\n").split("\t")
            yield place, literal if delimiter == "\t" else Bad("invalid CSV", "text follows a closing quote")
        place += len(taken)
        taken.clear()
