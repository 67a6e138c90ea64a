"""What one template writes to open and close an assistant turn, learned from a few marked conversations."""

import re
from dataclasses import dataclass
from functools import reduce

from aios_ray.sources.samples import Message
from aios_ray.tokenization.marks import (
    CALL,
    Marked,
    atoms,
    pattern_of,
    render_marked,
    shared_end,
    shared_start,
    stand_in,
)
from aios_ray.tokenization.probes import CALLING_TURN, TOOL_RESULT, TOOLS
from aios_ray.tokenization.templates import Template


@dataclass(frozen=True)
class Style:
    header: re.Pattern[str] | None
    """Finds what opens every assistant turn, if anything does."""
    prompt_tail: str
    """What the generation prompt adds to the header, such as `<think>`. It is header too, where it stands."""
    has_prompt: bool
    closer: str
    """What closes an assistant turn that a user's turn follows."""
    last_closer: str
    epilogue: str
    """A header that the template writes at the very end even when no prompt is asked for."""
    renders_calls: bool


def learn_style(template: Template) -> Style:
    # Some templates refuse a conversation without a system turn, and some one with it.
    needs_system = render_marked(template, _marked("user", "assistant")) is None
    opening = [stand_in({"role": "system"}, 9)] if needs_system else []

    def render(messages: list[Message], prompt: bool = False, with_tools: bool = False) -> Marked | None:
        return render_marked(template, opening + messages, TOOLS if with_tools else None, prompt)

    def ending(marked: Marked | None) -> str | None:
        return marked.frames[-1] if marked else None

    user, assistant, _, next_assistant = two_rounds = _marked(
        "user", "assistant", "user", "assistant"
    )
    single, double = render([user, assistant]), render(two_rounds)
    calling = [user, stand_in(CALLING_TURN, 1, content=False), stand_in(TOOL_RESULT, 2), next_assistant]
    called = render(calling, with_tools=True)
    thinking = {**assistant, "content": f"<think>\n{assistant['content']}\n</think>\n\nYes."}
    variants = [single, double, called, render([user, stand_in(assistant, 1, reasoning=True)])]
    variants.append(render([user, thinking]))
    leads = [marked.before(1) for marked in variants if marked]
    lead = reduce(shared_start, [text for text in leads if text is not None] or [""])

    user_closer = ending(render([user])) or ""
    prompt = ending(render([user], prompt=True)) or ""
    has_prompt = not user_closer.startswith(prompt)
    if has_prompt:
        lead = shared_start(prompt, lead)
    user_closer = shared_start(lead, user_closer)
    header_ends_user_turn = user_closer == lead
    header = lead[len(user_closer) :]
    if not header.strip():  # The template writes the header as the end of the user's turn.
        header, user_closer = lead, ""

    last_closer = ending(single) or ""
    prompted = ending(render([user, assistant], prompt=True)) or ""
    known_closers = [last_closer, user_closer]
    if header.strip() and (found := pattern_of(header).search(prompted)):
        known_closers.append(prompted[: found.start()])
    closer, epilogue = _closer(double, known_closers) if double else last_closer, ""
    if double and header_ends_user_turn and not has_prompt and shared_end(last_closer, lead).strip():
        closer = _without_opener(closer, double.frames[0])
        last_closer, epilogue = last_closer[: len(closer)], last_closer[len(closer) :]
    return Style(
        header=pattern_of(header) if header.strip() else None,
        prompt_tail=prompt[len(lead) :] if has_prompt else "",
        has_prompt=has_prompt,
        closer=closer,
        last_closer=last_closer,
        epilogue=epilogue,
        renders_calls=called is not None and any(mark.kind == CALL for mark in called.marks),
    )


def _marked(*roles: str) -> list[Message]:
    return [stand_in({"role": role}, position) for position, role in enumerate(roles)]


def _closer(two_rounds: Marked, known_closers: list[str]) -> str:
    """Between an answer and the next question stand a closer and a header. This finds where they meet."""
    between = two_rounds.before(2)
    if between is None:
        between = two_rounds.before(3) or ""
    closer = max((shared_start(between, known) for known in known_closers), key=len)
    if closer.strip():
        return closer
    # This closer is seen nowhere else, so tell it from the header that the first question has too.
    user_header = shared_end(between, two_rounds.before(0) or "")
    closer = between.removesuffix(user_header)
    return closer if user_header.strip() and closer.strip() else ""


def _without_opener(closer: str, beginning: str) -> str:
    """Drop a tag with which all headers begin. The text itself begins with that tag, perhaps after BOS."""
    *rest, last = atoms(closer) or [""]
    return (
        "".join(rest) if last in atoms(beginning)[:2] and last.strip() and "".join(rest).strip() else closer
    )
