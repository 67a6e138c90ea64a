"""What a reader hands to the tokenizer."""

from typing import Any, NamedTuple

Message = dict[str, Any]
"""A message as `apply_chat_template` takes it. `role` and `content` are strings, and no value is None.

`tool_calls`, where present, is a non-empty list of `{"type": "function", "function": {"name": str,
"arguments": dict}}`, each with its `id` if it had one. `weight`, where present, is 0.
"""


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


class Bad(NamedTuple):
    """A sample that gives no row."""

    reason: str
    """One of a few fixed phrases, by which samples are counted, such as `invalid JSON`."""
    detail: str = ""
    """What is wrong with this sample, in at most a line. It never holds a path or a line number."""


Sample = Conversation | str | Bad
"""A `str` is a text."""
