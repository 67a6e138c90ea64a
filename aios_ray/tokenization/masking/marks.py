"""Rendering conversations with marks in place of the content, to see what a template writes around it."""

import re
from typing import Any, NamedTuple

from aios_ray.sources.samples import Conversation, Message
from aios_ray.tokenization.templates.template import REASONING_FIELDS, Refusal, Template

CONTENT, CALL, REASONING = "c", "f", "r"

# Only letters and digits, in any case: a mark comes through trimming, escaping and JSON unharmed.
MARK = re.compile(r"qzxvjk9wkq(\d+)([cfr])qzx", re.IGNORECASE)

_ATOM = re.compile(r"<[^<>\s]{1,40}>|\[[^\[\]\s]{1,40}\]|\w+|.", re.DOTALL)
_DIGITS = re.compile(r"\d+")


class Mark(NamedTuple):
    message: int
    kind: str

    def __str__(self) -> str:
        return f"qzxvjk9wkq{self.message}{self.kind}qzx"


class Marked(NamedTuple):
    """A render, cut at its marks. `frames[i]` comes before `marks[i]`, and the last frame after all."""

    marks: list[Mark]
    frames: list[str]

    def before(self, message: int) -> str | None:
        """The frame in front of the message's first mark."""
        return next((f for m, f in zip(self.marks, self.frames, strict=False) if m.message == message), None)


def render_marked(
    template: Template,
    messages: list[Message],
    tools: list[dict[str, Any]] | None = None,
    prompt: bool = False,
) -> Marked | None:
    """None if the template refuses, as some do for a part of a conversation."""
    try:
        parts = MARK.split(template.render(Conversation(messages, tools), prompt))
    except Refusal:
        return None
    marks = [Mark(int(number), kind.lower()) for number, kind in zip(parts[1::3], parts[2::3], strict=True)]
    return Marked(marks, parts[::3])


def stand_in(message: Message, position: int, content: bool = True, reasoning: bool = False) -> Message:
    """`message` with marks for what it says. Names and ids stay: other turns may repeat them."""
    marked = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    if content:
        marked["content"] = str(Mark(position, CONTENT))
    if reasoning:
        marked["reasoning_content"] = str(Mark(position, REASONING))
    if "tool_calls" in message:
        arguments = {"value": str(Mark(position, CALL))}
        marked["tool_calls"] = [
            {**call, "function": {**call["function"], "arguments": arguments}}
            for call in message["tool_calls"]
        ]
    return marked


def shared_start(text: str, other: str) -> str:
    """The start of `text` that `other` has too, in whole tags and words, and with any number for any other.

    So `<think>` and `</think>` share nothing, and the headers of turn 2 and turn 10 share everything.
    """
    end = 0
    for ours, theirs in zip(_ATOM.finditer(text), _ATOM.finditer(other), strict=False):
        if ours[0] != theirs[0] and _DIGITS.sub("0", ours[0]) != _DIGITS.sub("0", theirs[0]):
            break
        end = ours.end()
    return text[:end]


def shared_end(text: str, other: str) -> str:
    """Like `shared_start`, from the other side."""
    length = 0
    for ours, theirs in zip(reversed(atoms(text)), reversed(atoms(other)), strict=False):
        if _DIGITS.sub("0", ours) != _DIGITS.sub("0", theirs):
            break
        length += len(ours)
    return text[len(text) - length :]


def atoms(text: str) -> list[str]:
    """`text` as tags, words and single characters."""
    return _ATOM.findall(text)


def pattern_of(text: str) -> re.Pattern[str]:
    """Finds `text`, with any number in place of each of its own."""
    return re.compile(r"\d+".join(map(re.escape, _DIGITS.split(text))))
