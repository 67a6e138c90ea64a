"""What the readers yield, and the parsing of one JSON record."""

import json
from collections.abc import Callable, Iterator
from typing import Any, Self

import msgspec

from aios_ray.sources.read_errors import too_deep
from aios_ray.sources.samples import Bad

Record = dict[str, Any]
Item = Record | str | Bad
"""What a format's reader finds at one place: a record, a text, or something unreadable."""
Items = Iterator[tuple[int, Item | None]]
"""Each item with its place in the part. None is no item: it only says that the part goes on to there."""


class VerbatimFloat(float):
    """A JSON number that prints as it was written, so that the answer `3.50` does not become `3.5`."""

    __slots__ = ("_text",)
    _text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number._text = text
        return number

    def __str__(self) -> str:
        return self._text


STRICT: dict[type, Callable[[str | bytes], Any]] = {
    number: msgspec.json.Decoder(float_hook=number).decode for number in (float, VerbatimFloat)
}


def parse_value(text: str, number: type = VerbatimFloat) -> Any:
    """Parse any JSON value, or raise ValueError."""
    try:
        try:
            value = STRICT[number](text)
        except msgspec.DecodeError:
            # Python and pandas write NaN for a missing value, which strict JSON does not have.
            value = json.loads(text, parse_float=number, parse_constant=lambda name: None)
            json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        raise too_deep() from None
    return value


def parse(text: str, number: type = VerbatimFloat) -> Record | Bad:
    """Parse the JSON text of one record. A bare list of messages is a conversation."""
    try:
        value = parse_value(text, number)
    except UnicodeEncodeError:
        return Bad("invalid Unicode", "a \\u escape is half of a surrogate pair")
    except json.JSONDecodeError as error:
        return Bad("invalid JSON", f"{error.msg.removesuffix(' at')} at column {error.colno}")
    except ValueError:
        return Bad("invalid JSON", "a number has too many digits")
    if type(value) is dict:
        return value
    if type(value) is list and value and all(type(item) is dict for item in value):
        return {"messages": value}
    return Bad("not a record", f"expected a JSON object, found {text[:40]}")
