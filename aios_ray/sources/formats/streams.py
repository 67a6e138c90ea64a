"""A file's bytes as a stream: decompressed, and refused if they are not what the name promises."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any

from aios_ray.sources.files import File, LocalFile
from aios_ray.sources.read_errors import ReadError, check_expansion

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK_BYTES = 1 << 20
_REQUEST_BYTES = 16 << 20
_OVERHANG_BYTES = 64 << 10

_COMPRESSED = "it is compressed, but its name does not say so. Add .{} to the name."
_POINTER = {
    rb"version https://git-lfs\.github\.com/spec/": (
        "it is a Git LFS pointer, not the data. Run `git lfs pull` in its repository."
    )
}
_NOT_DATA = {
    **_POINTER,
    rb"(?i)(\xef\xbb\xbf)?\s*(<!doctype html|<html[\s>]|<\?xml[^>]*>\s*<(Error>|!doctype html))": (
        "it is an HTML or error page, not data. The download failed or needs a login; download it again."
    ),
    rb"\xff\xfe|\xfe\xff|([^\0]\0){4}|(\0[^\0]){4}": "it is UTF-16, not UTF-8. Save it as UTF-8.",
    rb"PK\x03\x04": "it is a zip archive or a spreadsheet. Unpack it, or export it as CSV in UTF-8.",
}
_MAGIC = {
    "gzip": (rb"\x1f\x8b", _COMPRESSED.format("gz")),
    "zstd": (rb"\x28\xb5\x2f\xfd", _COMPRESSED.format("zst")),
    "bz2": (rb"BZh[1-9]1AY&SY", _COMPRESSED.format("bz2")),
    "xz": (rb"\xfd7zXZ\0", _COMPRESSED.format("xz")),
    "parquet": (rb"PAR1\x15", "it is a Parquet file. End its name with .parquet, or set `format: parquet`."),
}


def check_start(data: bytes, expected: str | None = None) -> None:
    """Refuse a file whose first bytes show it to be something else."""
    others = {magic: problem for kind, (magic, problem) in _MAGIC.items() if kind != expected}
    # Any sample can come to stand first in a block, a line of HTML too.
    for pattern, problem in (_POINTER if expected == "block" else _NOT_DATA | others).items():
        if re.match(pattern, data[:1024]):
            raise ReadError(problem)


class SeekableFile(io.RawIOBase):
    """A `File` as a file object, for libraries that want one."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0
        self._ahead, self._held_at, self._held = 0, 0, b""

    def read_ahead(self, size: int) -> None:
        """Make the next request this large, so that the small reads that follow it need none."""
        self._ahead = min(size, 2 * _REQUEST_BYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._file.size)
        if self._ahead and self._position < end:
            stop = min(max(end, self._position + self._ahead), self._file.size)
            self._ahead, self._held_at, self._held = 0, self._position, self._file.read(self._position, stop)
        if self._held_at <= self._position <= end <= self._held_at + len(self._held):
            data = self._held[self._position - self._held_at : end - self._held_at]
        else:
            data = self._file.read(self._position, end) if end > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def buffered(file: File) -> io.BufferedReader:
    return io.BufferedReader(SeekableFile(file), max(1, min(file.size, _read_size(file))))


def chunks(file: File, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    """Yield a file's bytes from `start` on. Past `end`, reads are small: they only finish a line."""
    stream = _decompressed(file) if file.compression else _uncompressed(file, start, end or file.size)
    for number, chunk in enumerate(stream):
        if number == 0 and start == 0:
            check_start(chunk, "block" if file.format == "block" else None)
        yield chunk


def _read_size(file: File) -> int:
    return CHUNK_BYTES if isinstance(file, LocalFile) else _REQUEST_BYTES


def _uncompressed(file: File, position: int, end: int) -> Iterator[bytes]:
    while position < file.size:
        stop = min(position + _read_size(file), position + abs(end - position) + _OVERHANG_BYTES, file.size)
        data = file.read(position, stop)
        for first in range(0, len(data), CHUNK_BYTES):
            yield data[first : first + CHUNK_BYTES]
        position = stop


def _decompressed(file: File) -> Iterator[bytes]:
    source = buffered(file)
    check_start(source.peek(), file.compression)
    expanded = 0
    try:
        if not file.size:
            raise EOFError("it is empty")
        for chunk in _gzip(source) if file.compression == "gzip" else _members(source, str(file.compression)):
            expanded += len(chunk)
            check_expansion(file.size, expanded)
            yield chunk
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise ReadError(
            f"it is cut short or corrupt as a {file.compression} archive ({error}). Get a new copy."
        ) from error


def _gzip(source: io.BufferedReader) -> Iterator[bytes]:
    with gzip.open(source) as stream:
        yield from iter(lambda: stream.read(CHUNK_BYTES), b"")


def _members(source: io.BufferedReader, compression: str) -> Iterator[bytes]:
    """Decompress every member of a bz2, xz or zstd file.

    `bz2.open` and `lzma.open` would take a corrupt later member for the end of the file.
    """
    new: Any = {"bz2": bz2.BZ2Decompressor, "xz": lzma.LZMADecompressor, "zstd": zstd.ZstdDecompressor}[
        compression
    ]
    chunk = bytearray()
    data = b""
    while data := data or source.read(_OVERHANG_BYTES):
        if not (data := data.lstrip(b"\0")):  # Padding.
            continue
        member = new()
        while not member.eof:
            if member.needs_input and not (data := data or source.read(_OVERHANG_BYTES)):
                raise EOFError("it ends too early")
            chunk += member.decompress(data, CHUNK_BYTES - len(chunk))
            data = b""
            if len(chunk) == CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
        data = member.unused_data
    if chunk:
        yield bytes(chunk)
