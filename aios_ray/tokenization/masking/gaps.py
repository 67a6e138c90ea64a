"""Finding the assistant's turns as the gaps in what a template writes of everything else.

The conversation is rendered once more with marks for the assistant alone. That gives all text outside the
turns exactly, however the template rewrites what it is given, and the turns are what lies between.
"""

import json
from functools import lru_cache

import msgspec

from aios_ray.sources.samples import Conversation, Message
from aios_ray.tokenization.masking.layout import Hole, TurnLayout, lay_out
from aios_ray.tokenization.masking.marks import MARK, Marked, atoms, render_marked, shared_start, stand_in
from aios_ray.tokenization.masking.style import learn_style
from aios_ray.tokenization.templates.template import Template, reasoning_of

CACHED_SHAPES = 512
CACHED_TURNS = 64


class Turn(msgspec.Struct, frozen=True, gc=False):
    """A stretch of the text, in characters. A message has two where a tool's result stands inside it."""

    message: int
    start: int
    end: int
    closed: bool
    """Whether the template ends it with some marker."""
    prompt_end: int
    """Where the generation prompt would end, or 0 if the turn does not begin as that prompt does."""


class Located(msgspec.Struct, frozen=True, gc=False):
    text: str
    turns: list[Turn]
    leaves_out: bool
    rewritten: bool
    """False if it is known that the template wrote all that the messages say."""


class GapFinder:
    def __init__(self, template: Template, with_tools: bool) -> None:
        self.template = template
        self.style = learn_style(template, with_tools)
        self._cached_layout = lru_cache(CACHED_SHAPES)(self._layout)

    def locate(self, conversation: Conversation, text: str) -> Located | None:
        """`text` is the conversation's render. None if the turns cannot be established."""
        if not self.style.is_known or MARK.search(text):
            return None
        messages, tools = conversation
        # Text outside a turn can depend on whether the turn is empty or reasons. The second try keeps both.
        for faithful in (False, True):
            stand_ins = [self._stand_in(message, n, faithful) for n, message in enumerate(messages)]
            mixed = [s if m["role"] == "assistant" else m for s, m in zip(stand_ins, messages, strict=True)]
            lay = self._cached_layout if len(messages) <= CACHED_TURNS else self._layout
            layout = lay(json.dumps([stand_ins, tools]))
            marked = render_marked(self.template, mixed, tools)
            if layout is None or marked is None:
                continue
            outside = self._outside(layout, marked, messages)
            turns = self._align(text, layout.holes, outside, messages) if outside else None
            if turns is not None:
                return Located(text, turns, layout.leaves_out, rewritten=True)
        return None

    def _layout(self, shape: str) -> TurnLayout | None:
        return lay_out(self.template, self.style, *json.loads(shape))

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

    def _outside(self, layout: TurnLayout, marked: Marked, messages: list[Message]) -> list[str] | None:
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

    def _turn(self, text: str, hole: Hole, header_end: int, prompted: int, end: int) -> Turn:
        tail = self.style.prompt_tail
        as_prompted = self.style.has_prompt and hole.has_header and text.startswith(tail, header_end)
        prompt_end = header_end + len(tail) if as_prompted else 0
        return Turn(hole.run.message, header_end + prompted, end, bool(hole.closing.strip()), prompt_end)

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
