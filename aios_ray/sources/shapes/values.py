"""The values inside a record, as the different writers store them."""

import math
from decimal import Decimal
from typing import Any

from aios_ray.sources.formats.records import parse_value
from aios_ray.sources.read_errors import MAX_NESTING, ReadError, too_deep

_MEDIA = ("image", "audio", "video")


class InvalidSample(Exception):
    """A record cannot become a sample, and is counted as bad. The arguments are those of `Bad`."""


def describe_type(value: Any) -> str:
    names = {dict: "an object", list: "a list", str: "a text", bool: "true or false", type(None): "missing"}
    return names.get(type(value), "a number" if isinstance(value, int | float) else type(value).__name__)


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        if isinstance(value, float) and math.isnan(value):
            raise InvalidSample("missing value", f"{what} is NaN")
        return str(value)
    if isinstance(value, list) and value:
        return "".join(_text_part(part, what) for part in value)
    if isinstance(value, dict) and "0" in value:
        raise InvalidSample("wrong type", f"{what} is a whole column; in pandas, save with orient='records'")
    raise InvalidSample(
        "missing value" if value is None else "wrong type", f"{what} is {describe_type(value)}"
    )


def _text_part(part: Any, what: str) -> str:
    if not isinstance(part, dict):
        raise InvalidSample("wrong type", f"{what} is a list, but not of typed parts")
    label = str(part.get("type") or next((key for key, value in part.items() if value is not None), ""))
    if label in ("text", "input_text", "output_text"):
        return as_text(part.get("content") if part.get("text") is None else part["text"], what)
    refuse_media(label, f"{what} has a part of type")
    raise InvalidSample("wrong type", f"{what} has a part of type {label[:40]!r}")


def refuse_media(label: str, where: str) -> None:
    for medium in _MEDIA:
        if medium in label.lower():
            raise ReadError(
                f"{where} {label[:40]!r}. Only text is trained on, and {medium} input is never dropped "
                "silently. Remove such samples from the data, or that part of each."
            )


def parse_embedded_json(value: Any, what: str) -> Any:
    """Parse `value` if it is a string. CSV cells, and OpenAI's `arguments`, hold structures as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return parse_value(value) if value.strip() else None
    except ValueError:
        raise InvalidSample("invalid JSON", f"{what} is a text that is not JSON") from None


def as_list(value: Any, what: str) -> list[Any]:
    value = parse_embedded_json(value, what)
    if value is None or isinstance(value, list):
        return value or []
    raise InvalidSample("wrong type", f"{what} is {describe_type(value)}, not a list")


def without_nulls(value: Any, depth: int = 1) -> Any:
    """Return `value` as plain JSON without null keys. Parquet pads every object with the others' keys."""
    if depth > MAX_NESTING:
        raise too_deep()
    if isinstance(value, dict):
        return {str(key): without_nulls(item, depth + 1) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item, depth + 1) for item in value]
    if isinstance(value, float | Decimal):
        return float(value)
    return value if value is None or isinstance(value, str | int) else str(value)
