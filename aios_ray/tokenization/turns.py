"""Finding the assistant's turns in the text that an unmodified template gives.

Most templates put each content between fixed frames. Then filling the layout gives the very same text, and
the turns' places are known. Otherwise the conversation is rendered once more with marks for the assistant
alone. That gives all text outside the turns exactly, and the turns are what lies between.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from aios_ray.sources.samples import Conversation, Message
from aios_ray.tokenization.layout import Hole, Layout, lay_out
from aios_ray.tokenization.marks import MARK, Marked, atoms, render_marked, shared_start, stand_in
from aios_ray.tokenization.style import learn_style
from aios_ray.tokenization.templates import Template, reasoning_of

_CACHED_SHAPES = 512
_CACHED_TURNS = 64


class Turn(NamedTuple):
    """A stretch of the text, in characters. A message has two where a tool's result stands inside it."""

    message: int
    start: int
    end: int
    closed: bool
    """Whether the template ends it with some marker."""
    prompt_end: int
    """Where the generation prompt would end, or -1 if the turn does not begin as that prompt does."""


class Located(NamedTuple):
    text: str
    turns: list[Turn]
    leaves_out: bool
    rewritten: bool
    """False if the template copied each content as it is, or only trimmed it."""


class TurnFinder:
    def __init__(self, template: Template, fast: bool) -> None:
        self.template = template
        self.style = learn_style(template)
        self.render_fast = template.fast_renderer() if fast else None
        self._cached_plain_layout = lru_cache(_CACHED_SHAPES)(self._plain_layout)
        self._cached_layout = lru_cache(_CACHED_SHAPES)(self._layout)

    def locate(self, conversation: Conversation) -> Located | None:
        """None if the turns cannot be established. Raises `Refusal` where the template does."""
        messages = conversation.messages
        if conversation.tools is not None or sum(map(len, messages)) != 2 * len(messages):
            return self._between_other_turns(conversation, self.template.render(conversation))
        roles = tuple([message["role"] for message in messages])
        layout = (self._cached_plain_layout if len(roles) <= _CACHED_TURNS else self._plain_layout)(roles)
        if layout is None:
            return self._between_other_turns(conversation, self.template.render(conversation))

        contents = [message["content"] for message in messages]
        trimmed = [content.strip() for content in contents]
        filled = self._fill(layout, contents)
        # The fast engine only ever confirms text that Jinja2's frames gave. It trims a little differently.
        if self.render_fast and trimmed == contents and self.render_fast(messages) == filled.text:
            return filled
        text = self.template.render(conversation)
        if text == filled.text or text == (filled := self._fill(layout, trimmed)).text:
            return filled
        return self._between_other_turns(conversation, text)

    def _plain_layout(self, roles: tuple[str, ...]) -> Layout | None:
        stand_ins = [stand_in({"role": role}, position) for position, role in enumerate(roles)]
        return lay_out(self.template, self.style, stand_ins, None)

    def _layout(self, shape: str) -> Layout | None:
        return lay_out(self.template, self.style, *json.loads(shape))

    def _fill(self, layout: Layout, contents: Sequence[str]) -> Located:
        marks, frames = layout.marked
        parts: list[str] = []
        starts, position = [], 0
        for mark, frame in zip(marks, frames, strict=False):
            content = contents[mark.message]
            parts += (frame, content)
            starts.append(position := position + len(frame))
            position += len(content)
        text = "".join([*parts, frames[-1]])
        turns = []
        for hole in layout.holes:
            message, first, last = hole.run
            end = starts[last] + len(contents[message]) + len(hole.closing)
            turns.append(self._turn(text, hole, starts[first] - len(hole.opening), hole.prompted, end))
        return Located(text, turns, layout.leaves_out, rewritten=False)

    def _turn(self, text: str, hole: Hole, header_end: int, prompted: int, end: int) -> Turn:
        tail = self.style.prompt_tail
        as_prompted = self.style.has_prompt and hole.has_header and text.startswith(tail, header_end)
        prompt_end = header_end + len(tail) if as_prompted else -1
        return Turn(hole.run.message, header_end + prompted, end, bool(hole.closing.strip()), prompt_end)

    def _between_other_turns(self, conversation: Conversation, text: str) -> Located | None:
        if MARK.search(text):
            return None
        messages, tools = conversation
        # Text outside a turn can depend on whether the turn is empty or reasons. The second try keeps both.
        for faithful in (False, True):
            stand_ins = [self._stand_in(message, n, faithful) for n, message in enumerate(messages)]
            mixed = [s if m["role"] == "assistant" else m for s, m in zip(stand_ins, messages, strict=True)]
            lay = self._cached_layout if len(messages) <= _CACHED_TURNS else self._layout
            layout = lay(json.dumps([stand_ins, tools]))
            marked = render_marked(self.template, mixed, tools)
            if layout is None or marked is None:
                continue
            outside = self._outside(layout, marked, messages)
            turns = self._align(text, layout.holes, outside, messages) if outside else None
            if turns is not None:
                return Located(text, turns, layout.leaves_out, rewritten=True)
        return None

    def _stand_in(self, message: Message, position: int, faithful: bool) -> Message:
        if message["role"] != "assistant":
            return stand_in(message, position)
        may_be_empty = faithful or (self.style.renders_calls and "tool_calls" in message)
        return stand_in(
            message,
            position,
            content=bool(message["content"].strip()) or not may_be_empty,
            reasoning=faithful and bool(reasoning_of(message)),
        )

    def _outside(self, layout: Layout, marked: Marked, messages: list[Message]) -> list[str] | None:
        """The text before, between and after the holes, from a render with marks for the assistant only."""
        # Without the other turns' marks, two runs of one message lie side by side.
        theirs = [mark for mark in layout.marked.marks if messages[mark.message]["role"] == "assistant"]
        if marked.marks != theirs:
            return None
        outside, closing, position = [], "", 0
        for hole in layout.holes:
            frame = marked.frames[position]
            start, end = len(shared_start(frame, closing)), len(frame) - len(hole.opening)
            if not frame.endswith(hole.opening):
                headers = list(self.style.header.finditer(frame)) if self.style.header else []
                end = headers[-1].end() if headers and hole.has_header else -1
            if end < start:
                return None
            outside.append(frame[start:end])
            closing, position = hole.closing, position + hole.run.last - hole.run.first + 1
        frame = marked.frames[-1]
        return [*outside, frame[len(shared_start(frame, closing)) :]]

    def _align(
        self, text: str, holes: list[Hole], outside: list[str], messages: list[Message]
    ) -> list[Turn] | None:
        """The turns, if there is exactly one way in which `text` is `outside` with something in each hole."""
        if not text.startswith(outside[0]) or not text.endswith(outside[-1]):
            return None
        turns, searched, start = [], [], len(outside[0])
        for number, (hole, following) in enumerate(zip(holes, outside[1:], strict=True)):
            content = messages[hole.run.message]["content"]
            copies = (hole.opening + copy + hole.closing for copy in (content, content.strip()))
            copied = next((len(c) for c in copies if text.startswith(c + following, start)), None)
            if number == len(holes) - 1:
                end = len(text) - len(following)
            elif copied is not None:
                end = start + copied
            else:
                end = text.find(following, start)
                searched.append(number)
            if end < start:
                return None
            prompted = hole.prompted if copied == end - start else self._prompted(text, start, end, content)
            turns.append(self._turn(text, hole, start, prompted, end))
            start = end + len(following)
        if any(text.find(outside[n + 1], turns[n].end + 1, turns[n + 1].end) >= 0 for n in searched):
            return None
        return turns

    def _prompted(self, text: str, start: int, end: int, content: str) -> int:
        """How far past `start` the generation prompt reaches, short of what the message itself supplies."""
        tail = self.style.prompt_tail
        reach = start + len(shared_start(text[start : min(end, start + len(tail) + 64)], tail))
        supplied = "".join(content[:256].split())[:64]
        # The template may have taken the message's own `<think>` out and written it back, respaced.
        position = reach
        for atom in ["", *reversed(atoms(text[max(0, start - 64) : reach]))]:
            position -= len(atom)
            if supplied and "".join(text[position : min(end, position + 1024)].split()).startswith(supplied):
                return position - start
        return reach - start
