"""One line of `samples.txt`: a JSON object is a record, and anything else is a text."""

from typing import Any

import msgspec

from aios_ray.sources.formats import records
from aios_ray.sources.formats.records import Record
from aios_ray.sources.read_errors import too_deep
from aios_ray.sources.samples import Bad

NOT_PLAIN = ("{", "\ufeff")
"""A text that starts like this would not be read back as it is."""

UNREADABLE = "aios:unreadable"
"""The key of the record that keeps the place of a sample that could not be read, so that it is counted."""


def read(line: str, number: type) -> Record | str | Bad:
    """Return the item that a line of a block holds."""
    if not line.startswith("{"):
        return line
    record = records.parse(line, number)
    if isinstance(record, Bad):
        return line
    match record.get(UNREADABLE):
        case [str(reason), str(detail)]:
            return Bad(reason, detail)
    return record


def write(item: Record | str | Bad) -> str:
    """Return the line, without its end, from which `read` gives `item` back."""
    if isinstance(item, Bad):
        item = {UNREADABLE: list(item)}
    elif isinstance(item, str):
        if item and item == item.strip() and not (item.startswith(NOT_PLAIN) or "\n" in item or "\r" in item):
            return item
        item = {"text": item}
    try:
        return _encode(item).decode()
    except RecursionError:
        raise too_deep() from None


def _encode_other(value: Any) -> Any:
    return msgspec.Raw(str(value)) if isinstance(value, records.VerbatimFloat) else str(value)


_encode = msgspec.json.Encoder(enc_hook=_encode_other).encode
