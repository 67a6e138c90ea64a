"""Where each span begins and ends in the skeleton of a conversation.

Consecutive placeholders of one assistant message make one span. The literal on each side of them is split
into what belongs to the span (its prefix and its suffix) and what is context.
"""

from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from aios_ray.sources.samples import Message
from aios_ray.tokenization.masking.matching import common_prefix, common_suffix
from aios_ray.tokenization.masking.placeholders import (
    CONTENT,
    TOOL_CALL,
    Skeleton,
    render_skeleton,
    with_placeholders,
)
from aios_ray.tokenization.masking.style import Style
from aios_ray.tokenization.templates.template import Template

_PROMPT_ROLES = ("user", "system", "developer")
_PLAIN_FIELDS = {"role", "content", "reasoning_content", "weight"}


class SpanBoundary(NamedTuple):
    """What the template itself writes at the two ends of one span."""

    message: int
    first: int
    last: int
    """`first` and `last` are the indices of the span's placeholders in the skeleton."""
    prefix: str
    """The text between the header and the first placeholder, such as an empty `<think>` block."""
    prompt_overlap: int
    """How many characters of `prefix` the generation prompt has too."""
    suffix: str
    """The text after the last placeholder, through the end marker."""
    has_header: bool
    """Whether a header precedes the span. None does where a turn goes on after a tool's result."""


@dataclass(frozen=True)
class Boundaries:
    """A skeleton, and the boundaries of the spans in it."""

    skeleton: Skeleton
    spans: list[SpanBoundary]
    leaves_out: bool
    """Whether the template writes nothing of some message or tool call."""


def find_boundaries(
    template: Template, style: Style, messages: list[Message], tools: list[dict[str, Any]] | None
) -> Boundaries | None:
    """Find the boundaries of the spans of `messages`, which hold placeholders for all their content.

    Return None if the template refuses the messages, or if a boundary cannot be established.
    """
    skeleton = render_skeleton(template, messages, tools)
    if skeleton is None:
        return None
    splitter = _LiteralSplitter(template, style, messages, tools, skeleton)
    spans: list[SpanBoundary] = []
    last = -1
    for message, placeholders in groupby(skeleton.placeholders, key=lambda placeholder: placeholder.message):
        first, last = last + 1, last + len(list(placeholders))
        if messages[message]["role"] != "assistant":
            continue
        is_adjacent = spans and spans[-1].last + 1 == first
        found = splitter.prefix(message, first, taken=len(spans[-1].suffix) if is_adjacent else 0)
        suffix = splitter.suffix(message, last)
        if found is None or suffix is None:
            return None
        prefix, has_header = found
        prompt_overlap = len(common_prefix(prefix, style.prompt_tail))
        spans.append(SpanBoundary(message, first, last, prefix, prompt_overlap, suffix, has_header))
    written = {placeholder.message for placeholder in skeleton.placeholders}
    called = {placeholder.message for placeholder in skeleton.placeholders if placeholder.kind == TOOL_CALL}
    leaves_out = any(n not in (called if "tool_calls" in m else written) for n, m in enumerate(messages))
    return Boundaries(skeleton, spans, leaves_out)


@dataclass
class _LiteralSplitter:
    """Splits the literals of one skeleton at the headers and end markers that the style knows.

    Where the style does not tell, it renders just the nearby messages, so time stays linear in the turns.
    """

    template: Template
    style: Style
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    skeleton: Skeleton

    def prefix(self, message: int, first: int, taken: int) -> tuple[str, bool] | None:
        """Return the prefix of the span that starts at placeholder `first`, and whether it has a header.

        The first `taken` characters of the literal are the suffix of the span before.
        """
        literal = self.skeleton.literals[first]
        if self.style.header and (header := self.style.header.search(literal, taken)):
            return literal[header.end() :], True
        if first == 0:
            return "", False
        # With no header, the span begins where a prompt that stopped before it would end.
        previous = self.skeleton.placeholders[first - 1].message
        role, kind = self.messages[previous]["role"], self.skeleton.placeholders[first].kind
        if role == "assistant" and not literal[taken:].strip():  # The template joins two answers.
            return literal[taken:], False
        if (prompt := self._last_literal(previous, prompt=True, without_content=message)) is not None:
            prompt = prompt.removesuffix(self.style.prompt_tail)
            is_prompted = self.style.has_prompt and common_prefix(prompt, literal) == prompt
            may_lack_header = role not in _PROMPT_ROLES or (self.style.header and self.style.has_prompt)
            if is_prompted or (kind != CONTENT and may_lack_header):
                prefix = literal[max(taken, len(common_prefix(literal, prompt))) :]
                return prefix if prefix.strip() else "", False
        # This header is seen nowhere else, so all of the literal may be header. But a call begins inside it.
        return None if kind == TOOL_CALL else ("", False)

    def suffix(self, message: int, last: int) -> str | None:
        """Return the suffix of the span that ends at placeholder `last`, or None if it cannot be told."""
        literal = self.skeleton.literals[last + 1]
        if message == len(self.messages) - 1 and last == len(self.skeleton.placeholders) - 1:
            return self._without_epilogue(literal)
        end_marker, last_end_marker = self.style.end_marker, self.style.last_end_marker
        suffix = max(common_prefix(literal, end_marker), common_prefix(literal, last_end_marker), key=len)
        in_call = self.skeleton.placeholders[last].kind == TOOL_CALL
        if not in_call and self.messages[message].keys() <= _PLAIN_FIELDS:
            return suffix
        # The rest of a call, or another field, comes first. It is what ends a conversation that ends here.
        as_last = self._last_literal(message, prompt=False, without_content=message if in_call else None)
        if as_last is None:
            found = literal.find(end_marker) if end_marker.strip() else -1
            return literal[: found + len(end_marker)] if found >= 0 else None
        as_last = self._without_epilogue(as_last)
        as_earlier = as_last.removesuffix(last_end_marker) + end_marker
        return max(common_prefix(literal, as_last), common_prefix(literal, as_earlier), suffix, key=len)

    def _without_epilogue(self, literal: str) -> str:
        return literal.removesuffix(common_suffix(literal, self.style.epilogue))

    def _last_literal(self, last_message: int, prompt: bool, without_content: int | None) -> str | None:
        """Return the literal that ends the conversation if it stops at `last_message`."""
        start = last_message
        while start > 0 and self.messages[start]["role"] not in ("assistant", "user"):
            start -= 1
        window = [
            {**message, "content": ""} if index == without_content else message
            for index, message in enumerate(self.messages[start : last_message + 1], start)
        ]
        if start > 0:
            history = [message for message in self.messages[:1] if message["role"] == "system"]
            if window[0]["role"] == "assistant":
                history.append(with_placeholders({"role": "user"}, len(self.messages)))
            window = history + window
        skeleton = render_skeleton(self.template, window, self.tools, prompt)
        if skeleton and skeleton.placeholders and skeleton.placeholders[-1].message == last_message:
            return skeleton.literals[-1]
        return None
