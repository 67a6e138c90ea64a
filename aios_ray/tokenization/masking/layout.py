"""Where the assistant's turns begin and end in conversations of one shape.

The shape is rendered with marks for all content. Each run of one assistant message's marks is a hole, and
the frames on both sides of it are cut into what belongs to the turn and what does not.
"""

from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from aios_ray.sources.samples import Message
from aios_ray.tokenization.masking.marks import (
    CALL,
    CONTENT,
    Marked,
    render_marked,
    shared_end,
    shared_start,
    stand_in,
)
from aios_ray.tokenization.masking.style import Style
from aios_ray.tokenization.templates.template import Template

_ASKING = ("user", "system", "developer")
_PLAIN_FIELDS = {"role", "content", "reasoning_content", "weight"}


class Run(NamedTuple):
    message: int
    first: int
    last: int
    """Positions among the marks."""


class Hole(NamedTuple):
    run: Run
    opening: str
    """What the template writes between the header and the first mark."""
    prompted: int
    """How much of `opening` the generation prompt has too."""
    closing: str
    """What the template writes after the last mark, through the end of the turn."""
    has_header: bool
    """False where the turn goes on after a tool's result, or the template has no headers."""


@dataclass(frozen=True)
class TurnLayout:
    marked: Marked
    holes: list[Hole]
    leaves_out: bool
    """Whether the template writes nothing of some message or tool call."""


def _assistant_runs(marked: Marked, messages: list[Message]) -> list[Run]:
    runs, position = [], 0
    for message, marks in groupby(marked.marks, key=lambda mark: mark.message):
        length = len(list(marks))
        if messages[message]["role"] == "assistant":
            runs.append(Run(message, position, position + length - 1))
        position += length
    return runs


def lay_out(
    template: Template, style: Style, stand_ins: list[Message], tools: list[dict[str, Any]] | None
) -> TurnLayout | None:
    """None if the template refuses the marked conversation, or a turn's edge cannot be told."""
    marked = render_marked(template, stand_ins, tools)
    if marked is None:
        return None
    edges = _Edges(template, style, stand_ins, tools, marked)
    holes: list[Hole] = []
    for run in _assistant_runs(marked, stand_ins):
        adjacent = holes and holes[-1].run.last + 1 == run.first
        opened = edges.opening(run, taken=len(holes[-1].closing) if adjacent else 0)
        closing = edges.closing(run)
        if opened is None or closing is None:
            return None
        opening, has_header = opened
        holes.append(Hole(run, opening, len(shared_start(opening, style.prompt_tail)), closing, has_header))
    written = {mark.message for mark in marked.marks}
    called = {mark.message for mark in marked.marks if mark.kind == CALL}
    leaves_out = any(n not in (called if "tool_calls" in m else written) for n, m in enumerate(stand_ins))
    return TurnLayout(marked, holes, leaves_out)


@dataclass
class _Edges:
    """Odd edges are read off a render of just the messages around them, so time stays linear in the turns."""

    template: Template
    style: Style
    stand_ins: list[Message]
    tools: list[dict[str, Any]] | None
    marked: Marked

    def opening(self, run: Run, taken: int) -> tuple[str, bool] | None:
        """`taken` characters of the frame close the turn before."""
        frame = self.marked.frames[run.first]
        if self.style.header and (header := self.style.header.search(frame, taken)):
            return frame[header.end() :], True
        if run.first == 0:
            return "", False
        # With no header, the turn begins where a prompt that stopped before it would end.
        previous = self.marked.marks[run.first - 1].message
        role, kind = self.stand_ins[previous]["role"], self.marked.marks[run.first].kind
        if role == "assistant" and not frame[taken:].strip():  # The template joins two answers.
            return frame[taken:], False
        if (prompt := self._ending(previous, prompt=True, without_content=run.message)) is not None:
            prompt = prompt.removesuffix(self.style.prompt_tail)
            is_prompted = self.style.has_prompt and shared_start(prompt, frame) == prompt
            may_lack_header = role not in _ASKING or (self.style.header and self.style.has_prompt)
            if is_prompted or (kind != CONTENT and may_lack_header):
                opening = frame[max(taken, len(shared_start(frame, prompt))) :]
                return opening if opening.strip() else "", False
        # This header is seen nowhere else, so all of the frame may be header. But a call begins inside it.
        return None if kind == CALL else ("", False)

    def closing(self, run: Run) -> str | None:
        frame = self.marked.frames[run.last + 1]
        if run.message == len(self.stand_ins) - 1 and run.last == len(self.marked.marks) - 1:
            return self._without_epilogue(frame)
        closer, last_closer = self.style.closer, self.style.last_closer
        closing = max(shared_start(frame, closer), shared_start(frame, last_closer), key=len)
        in_call = self.marked.marks[run.last].kind == CALL
        if not in_call and self.stand_ins[run.message].keys() <= _PLAIN_FIELDS:
            return closing
        # The rest of a call, or another field, comes first. It is what ends a conversation that ends here.
        ending = self._ending(run.message, prompt=False, without_content=run.message if in_call else None)
        if ending is None:
            found = frame.find(closer) if closer.strip() else -1
            return frame[: found + len(closer)] if found >= 0 else None
        ending = self._without_epilogue(ending)
        midway = ending.removesuffix(last_closer) + closer
        return max(shared_start(frame, ending), shared_start(frame, midway), closing, key=len)

    def _without_epilogue(self, ending: str) -> str:
        return ending.removesuffix(shared_end(ending, self.style.epilogue))

    def _ending(self, last: int, prompt: bool, without_content: int | None) -> str | None:
        """What follows the last mark when the conversation stops at message `last`."""
        first = last
        while first > 0 and self.stand_ins[first]["role"] not in ("assistant", "user"):
            first -= 1
        window = [
            {**message, "content": ""} if position == without_content else message
            for position, message in enumerate(self.stand_ins[first : last + 1], first)
        ]
        if first > 0:
            start = [message for message in self.stand_ins[:1] if message["role"] == "system"]
            if window[0]["role"] == "assistant":
                start.append(stand_in({"role": "user"}, len(self.stand_ins)))
            window = start + window
        marked = render_marked(self.template, window, self.tools, prompt)
        return marked.frames[-1] if marked and marked.marks and marked.marks[-1].message == last else None
