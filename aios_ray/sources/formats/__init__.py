"""From the bytes of a part to its records and texts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from aios_ray.errors import AiosError
from aios_ray.sources.faults import Fault
from aios_ray.sources.formats import delimited, json_files, lines
from aios_ray.sources.formats.records import Items, Written
from aios_ray.sources.pieces import Part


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
        case "json" | "jsonl" | "block":
            return json_files.items(part, number)
    raise ValueError(f"The format {part.file.format!r} has no reader.")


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
