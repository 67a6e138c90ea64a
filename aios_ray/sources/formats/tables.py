"""Parquet and Arrow."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from aios_ray.sources.faults import MAX_RECORD_BYTES, Fault, check_expansion, too_large
from aios_ray.sources.formats import streams
from aios_ray.sources.formats.records import Record
from aios_ray.sources.pieces import Part

_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 256


def rows(part: Part) -> Iterator[tuple[int, Record]]:
    place = expanded = 0
    with _explained(part):
        for whole in _parquet(part) if part.file.format == "parquet" else _arrow(part):
            expanded += whole.nbytes
            check_expansion(part.file.size, expanded)
            for first in range(0, len(whole), _BATCH_ROWS):
                batch = whole.slice(first, _BATCH_ROWS)
                if batch.nbytes > MAX_RECORD_BYTES:
                    for row in range(len(batch)):
                        if batch.slice(row, 1).nbytes > MAX_RECORD_BYTES:
                            raise too_large(place + row + 1)
                yield from enumerate(batch.to_pylist(maps_as_pydicts="lossy"), place + 1)
                place += len(batch)


def rows_before(part: Part) -> int:
    file = _open_parquet(streams.Seekable(part.file))
    return sum(group.rows for group in _row_groups(file) if group.start < part.start)


class _RowGroup(NamedTuple):
    number: int
    rows: int
    start: int
    end: int
    expanded_bytes: int


def _open_parquet(source: streams.Seekable) -> pq.ParquetFile:
    return pq.ParquetFile(source, buffer_size=_BATCH_BYTES, pre_buffer=False, page_checksum_verification=True)


def _row_groups(file: pq.ParquetFile) -> Iterator[_RowGroup]:
    start = 0
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        if group.num_rows and group.num_columns:
            columns = [group.column(column) for column in range(group.num_columns)]
            # Never backwards, so that pieces keep the rows in order however the file is laid out.
            start = max(start, columns[0].dictionary_page_offset or columns[0].data_page_offset)
            end = columns[-1].data_page_offset + columns[-1].total_compressed_size
            yield _RowGroup(number, group.num_rows, start, end, group.total_byte_size)


def _parquet(part: Part) -> Iterator[pa.RecordBatch]:
    source = streams.Seekable(part.file)
    file = _open_parquet(source)
    own = [
        group for group in _row_groups(file) if part.start <= min(group.start, part.file.size - 1) < part.end
    ]
    if own:
        source.hold(own[0].start, own[-1].end)
    for group in own:
        check_expansion(part.file.size, group.expanded_bytes)
        fitting = _BATCH_BYTES * group.rows // max(group.expanded_bytes, 1)
        yield from file.iter_batches(min(max(fitting, 1), _BATCH_ROWS), [group.number], use_threads=False)


def _arrow(part: Part) -> Iterator[pa.RecordBatch]:
    if part.file.head(6) == b"ARROW1":
        file = pa.ipc.open_file(streams.Seekable(part.file))
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        batches = pa.ipc.open_stream(streams.buffered(part.file))
    for batch in batches:
        batch.validate(full=True)  # Arrow trusts the offsets in the file, and would read past its buffers.
        yield batch


@contextmanager
def _explained(part: Part) -> Iterator[None]:
    kind = part.file.format.title()
    if part.file.compression:
        raise Fault(f"{kind} cannot be read inside a {part.file.compression} archive. Decompress it first.")
    try:
        yield
    except UnicodeDecodeError as error:
        raise Fault("a text column holds bytes that are not UTF-8. Write the file again.") from error
    except (pa.ArrowException, OSError) as error:
        streams.check_start(part.file.head(1024), "parquet")
        cause = str(error).strip().partition("\n")[0]
        raise Fault(
            f"it is cut short, corrupt or not {kind} ({cause}). Download or copy it again."
        ) from error
