"""From a record to a sample. Each record's own columns decide its shape."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from aios_ray.sources.faults import unwrapping
from aios_ray.sources.formats.records import Record
from aios_ray.sources.samples import Bad, Conversation, Message, Sample
from aios_ray.sources.shapes.messages import read_messages, read_tools
from aios_ray.sources.shapes.values import Unusable, as_list, as_text, refuse_media

UNKNOWN_SHAPE = "unknown shape"

_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "input"),
    "completion": ("output", "completion", "response", "solution", "answer"),
    "input": ("input", "context"),
    "text": ("text",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
}
"""For each part of a sample, the columns that hold it, best first."""
_SHAPES = (("messages",), ("prompt", "completion"), ("text",))
OPTIONAL_PARTS = frozenset(_NAMES).difference(*_SHAPES)
_SPEAKER_KEYS = {"role", "from", "speaker", "sender"}
_MEDIA_COLUMN = re.compile(r"(image|audio|video)(s|_urls?|_paths?)?")


class Shapes:
    def __init__(self, columns: Mapping[str, str]) -> None:
        self._columns = columns
        self._turn_keys = columns.get("role"), columns.get("content")
        self._layout = lru_cache(maxsize=256)(self._find_layout)

    def sample(self, record: Record) -> Sample:
        present = tuple(record)
        if None in record.values():
            present = tuple(key for key in present if record[key] is not None)
        shape, layout, media = self._layout(present)
        try:
            if shape is None:
                return Bad(UNKNOWN_SHAPE, f"its columns are {listed(present)}")
            for column in media:
                if record[column] not in ("", [], "[]"):
                    refuse_media(column, "the record has a value in the column")
            if shape == "text":
                return _text(as_text(record[layout["text"]], layout["text"]))
            if shape == "messages":
                messages = read_messages(record[layout["messages"]], *self._turn_keys)
            else:
                messages = self._exchange(record, layout)
            if not messages:
                return Bad("empty sample", "it has no messages")
            if "system" in layout and record[layout["system"]] != "" and messages[0]["role"] != "system":
                system = as_text(record[layout["system"]], layout["system"])
                messages = [{"role": "system", "content": system}, *messages]
            return Conversation(messages, read_tools(record[layout["tools"]]) if "tools" in layout else None)
        except Unusable as problem:
            return Bad(*problem.args)

    def advice(self, record: Record) -> str:
        """What to tell the user when no record has a known shape."""
        for key, value in record.items():
            if self._holds_samples(value):
                return f"the records are wrapped in an object, under {key[:40]!r}. {unwrapping(key)}"
        found = f"The columns found are {listed(tuple(record))}."
        if absent := [name for part, name in self._columns.items() if part in _NAMES and name not in record]:
            return f"`columns` names {listed(tuple(absent))}, which the records lack. {found} Correct it."
        texts = [key for key, value in record.items() if isinstance(value, str)]
        lists = [key for key, value in record.items() if isinstance(value, list)]
        first, second = (_in_yaml(name) for name in [*texts, "COLUMN", "COLUMN"][:2])
        return (
            f"the records have no known shape. {found} Add one of these beside `path`:\n"
            f"  columns: {{prompt: {first}, completion: {second}}}\n"
            f"  columns: {{text: {first}}}\n"
            f"  columns: {{messages: {_in_yaml(lists[0]) if lists else 'COLUMN'}}}\n"
            + (
                f"Or does {lists[0][:40]!r} hold the records? {unwrapping(lists[0])}"
                if lists
                else "In CSV and TSV, the header must be the first row: remove any title above it."
            )
        )

    def _holds_samples(self, value: Any) -> bool:
        """Whether it is a list of records of a known shape. A turn may have a `text` too."""
        first = value[0] if isinstance(value, list) and value else None
        if not isinstance(first, dict) or not _SPEAKER_KEYS.isdisjoint(first):
            return False
        return self._layout(tuple(first))[0] is not None

    def _find_layout(self, present: tuple[str, ...]) -> tuple[str | None, dict[str, str], list[str]]:
        """The shape's first part, the column of each part, and the columns that hold other media."""
        free = {key.lower(): key for key in sorted(present) if key not in self._columns.values()}
        layout = {part: column for part, column in self._columns.items() if column in present}
        for part, names in _NAMES.items():
            if part not in self._columns and (name := next((n for n in names if n in free), None)):
                layout[part] = free.pop(name)
        asked = [shape for shape in _SHAPES if not self._columns.keys().isdisjoint(shape)]
        shape = next((shape[0] for shape in asked or _SHAPES if all(part in layout for part in shape)), None)
        if present == ("text",) and not shape:  # How blocks store a text that is not a plain line.
            return "text", {"text": "text"}, []
        media = [key for name, key in free.items() if _MEDIA_COLUMN.fullmatch(name)]
        if shape == "text":  # An article may link to its picture, and `columns` asks for the text alone.
            media = [key for key in media if "_url" not in key.lower() and "text" not in self._columns]
        return shape, layout, media

    def _exchange(self, record: Record, layout: dict[str, str]) -> list[Message]:
        """Alpaca, prompt and completion, or question and answer."""
        messages = []
        for earlier in as_list(record[layout["history"]], "history") if "history" in layout else ():
            if isinstance(earlier, list) and len(earlier) == 2:
                earlier = [
                    {"role": "user", "content": earlier[0]},
                    {"role": "assistant", "content": earlier[1]},
                ]
            messages += read_messages(earlier if isinstance(earlier, list) else [earlier], *self._turn_keys)
        for role, parts in (("user", ("prompt", "input")), ("assistant", ("completion",))):
            columns = [layout[part] for part in parts if part in layout]
            if _holds_messages(record[columns[0]]):
                messages += read_messages(record[columns[0]], *self._turn_keys)
                continue
            content = "\n\n".join(filter(None, (as_text(record[column], column) for column in columns)))
            if not content.strip():
                raise Unusable("missing value", f"{columns[0]} is empty")
            messages.append({"role": role, "content": content})
        return messages


def _text(text: str) -> Sample:
    return text if text and not text.isspace() else Bad("empty sample", "its text is empty")


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(turn, dict) and turn.get("role") for turn in value)


def listed(names: tuple[str, ...]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) + (", ..." if len(names) > 20 else "") or "none"


def _in_yaml(name: str) -> str:
    return name if name.isidentifier() else json.dumps(name[:40], ensure_ascii=False)
