"""JSON that is not one record a line: an array, or indented records one after another. It is streamed."""

import json
import re
from collections.abc import Iterator
from typing import Any

from aios_ray.sources.formats import lines
from aios_ray.sources.read_errors import MAX_RECORD_BYTES, ReadError, too_deep, too_large

HEAD_BYTES = 64 << 10

_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_OPENS_ARRAY = re.compile(rb'\[\s*[\[\]{"]')
_ARRAY_A_LINE = re.compile(rb"\[[^\r\n]*\][ \t]*[\r\n]\s*[\[{]")
_OPENS_INDENTED = re.compile(
    rb'\{(\s*"[^"\r\n]*"\s*:\s*[\[{]+)?[ \t]*[\r\n]\s*("|\{[ \t]*[\r\n]|\{"(role|from)")'
)
_OPENS_WRAPPED = re.compile(rb"\{[^\r\n]*\[[ \t]*[\r\n]\s*\{[^\r\n]*\},[ \t]*[\r\n]")
_OPEN_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+\\?', re.DOTALL)
_LONGEST_TOKEN = 16
"""An error this near the end of the buffer may be a word, number or escape that the next chunk completes."""


def is_document(head: bytes) -> bool:
    """Tell whether JSON that starts with `head` is something other than JSON Lines."""
    head = head[:HEAD_BYTES].removeprefix(b"\xef\xbb\xbf").lstrip()
    if _OPENS_ARRAY.match(head):
        return not _ARRAY_A_LINE.match(head)
    return bool(_OPENS_INDENTED.match(head) or _OPENS_WRAPPED.match(head))


def elements(chunks: Iterator[bytes]) -> Iterator[str]:
    """Yield the JSON text of each element of the top-level arrays, and of each other top-level value."""
    text = _JsonWindow(lines.decode_stream(chunks))
    while text.peek():
        if not text.take("["):
            yield text.value()
            continue
        while not text.take("]"):
            yield text.value()
            if not text.take(",") and text.peek() != "]":
                raise text.broken("Expecting ',' or ']'", text.position)


class _JsonWindow:
    """A window that moves over the text and holds at least the value being read."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self.position = 0
        self._window = ""
        self._chunks = chunks
        self._lines_above = 0
        self._values = 0
        self._scan: Any = json.JSONDecoder(parse_float=len, parse_int=len).raw_decode

    def peek(self) -> str:
        """Return the next character that is not white space, or an empty string at the end."""
        while True:
            space = _SPACE.match(self._window, self.position)
            self.position = space.end() if space else self.position
            if self.position < len(self._window) or not self._grow():
                return self._window[self.position : self.position + 1]

    def take(self, sign: str) -> bool:
        """Step over the next character if it is `sign`, and tell whether it was."""
        found = self.peek() == sign
        self.position += found
        return found

    def value(self) -> str:
        """Step over the next JSON value, and return its text."""
        self.peek()
        self._values += 1
        while True:
            try:
                _, end = self._scan(self._window, self.position)
            except RecursionError:
                raise too_deep(self._values) from None
            except json.JSONDecodeError as error:
                unclosed = _OPEN_STRING.fullmatch(self._window, error.pos)
                if (unclosed or len(self._window) - error.pos < _LONGEST_TOKEN) and self._grow():
                    continue
                raise self.broken(error.msg, len(self._window) if unclosed else error.pos) from None
            if end - self.position > MAX_RECORD_BYTES:
                raise too_large(self._values)
            if len(self._window) - end >= _LONGEST_TOKEN or not self._grow():
                start, self.position = self.position, end
                return self._window[start:end]

    def broken(self, problem: str, position: int) -> ReadError:
        line = self._lines_above + self._window.count("\n", 0, position) + 1
        if not self._window[position:].strip():
            return ReadError(
                "the JSON ends too early: it is cut short. Download or copy it again.", line, "line"
            )
        return ReadError(
            f"invalid JSON ({problem.removesuffix(' at')}) near {self._window[position : position + 30]!r}, "
            "so the records after it cannot be told apart. Correct it there.",
            line,
            "line",
        )

    def _grow(self) -> bool:
        """Double the unread text, so that a large value is scanned only a few times. False at the end."""
        unread = len(self._window) - self.position
        if unread > MAX_RECORD_BYTES + _LONGEST_TOKEN:
            raise too_large(self._values)
        more, size = [], 0
        for chunk in self._chunks:
            more.append(chunk)
            size += len(chunk)
            if size > min(unread, MAX_RECORD_BYTES - unread):
                break
        if size:
            self._lines_above += self._window.count("\n", 0, self.position)
            self._window = "".join([self._window[self.position :], *more])
            self.position = 0
        return size > 0
