"""A conversation as a shape and phrases, and a template's text for one shape with blanks for the phrases.

The shape keeps what templates commonly act on: roles, fields, reasoning tags, and white space at the edges.
"""

import re
from bisect import bisect_right
from itertools import accumulate, count
from typing import Any

from aios_ray.sources.samples import Message
from aios_ray.tokenization.masking.gaps import Located, Turn
from aios_ray.tokenization.templates.template import REASONING_FIELDS

Shape = tuple[str | tuple[tuple[str, Any], ...], ...]
"""For each message its fields; or just its role, if it has only a content and that is one phrase."""

_SAID = ("content", *REASONING_FIELDS)
_TAG = re.compile("(</?think>)")
_PHRASE = "\0"
_BLANK = re.compile(r"jxqwz7vk(\d+)xqj")


def taken_apart(messages: list[Message]) -> tuple[Shape | None, list[str]]:
    """No shape if a message holds a structure, such as a tool call."""
    shape: list[Any] = []
    phrases: list[str] = []
    for message in messages:
        content = message["content"]
        if len(message) == 2 and "think>" not in content and content.strip() == content:
            shape.append(message["role"])
            phrases.append(content)
            continue
        fields = []
        for name, value in message.items():
            if not isinstance(value, str | int):
                return None, []
            fields.append((name, _skeleton(str(value), phrases) if name in _SAID else value))
        shape.append(tuple(fields))
    return tuple(shape), phrases


def _skeleton(text: str, phrases: list[str]) -> str:
    """The tags of `text` and the white space around them. The rest goes to `phrases`."""
    parts = _TAG.split(text)
    for position in range(0, len(parts), 2):
        if phrase := parts[position].strip():
            phrases.append(phrase)
            parts[position] = parts[position].replace(phrase, _PHRASE, 1)
    return "".join(parts)


def blanks_for(shape: Shape) -> tuple[list[Message], int]:
    """A conversation of this shape with a numbered blank for each phrase, and how many there are."""
    numbers = count()
    messages = []
    for fields in shape:
        message = {"role": fields, "content": _PHRASE} if isinstance(fields, str) else dict(fields)
        for name in message:
            if name in _SAID:
                message[name] = re.sub(_PHRASE, lambda _: f"jxqwz7vk{next(numbers)}xqj", message[name])
        messages.append(message)
    return messages, next(numbers)


class Outline:
    def __init__(self, located: Located, phrases: int) -> None:
        """`located` is of the conversation that `blanks_for` gives."""
        blanks = [blank for blank in _BLANK.finditer(located.text) if int(blank[1]) < phrases]
        starts, ends = [blank.start() for blank in blanks], [blank.end() for blank in blanks]
        self._order = [int(blank[1]) for blank in blanks]
        self._in_order = self._order == list(range(phrases))
        self._parts = [""] * (2 * len(blanks) + 1)
        self._parts[::2] = [located.text[a:b] for a, b in zip([0, *ends], [*starts, None], strict=True)]
        widths = [0, *accumulate(len(blank[0]) for blank in blanks)]

        def anchored(position: int) -> tuple[int, int]:
            """How many blanks come before it, and how many other characters."""
            before = bisect_right(ends, position)
            return before, position - widths[before]

        self._turns = [
            (
                turn.message,
                *anchored(turn.start),
                *anchored(turn.end),
                turn.closed,
                *anchored(turn.prompt_end),
            )
            for turn in located.turns
        ]
        self._leaves_out = located.leaves_out
        self._rewritten = len(set(self._order)) < phrases

    def filled(self, phrases: list[str]) -> Located:
        if not self._in_order:
            phrases = [phrases[number] for number in self._order]
        parts = self._parts.copy()
        parts[1::2] = phrases
        widths = [0, *accumulate(map(len, phrases))]
        turns = [
            Turn(message, widths[a] + start, widths[b] + end, closed, widths[c] + prompt_end)
            for message, a, start, b, end, closed, c, prompt_end in self._turns
        ]
        return Located("".join(parts), turns, self._leaves_out, self._rewritten)
