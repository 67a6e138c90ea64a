"""What one template writes to open and close an assistant turn, learned from a few marked conversations."""

import re
from dataclasses import dataclass
from functools import reduce

from aios_ray.sources.samples import Message
from aios_ray.tokenization.masking.marks import (
    CALL,
    Marked,
    atoms,
    pattern_of,
    render_marked,
    shared_end,
    shared_start,
    stand_in,
)
from aios_ray.tokenization.templates.probes import CALLING_TURN, TOOL_RESULT, TOOLS
from aios_ray.tokenization.templates.template import Template

_OPENINGS = [(), ("system",), ("user", "assistant"), ("system", "user", "assistant")]
"""Some templates refuse a conversation without a system turn, some one with it, and some a short one."""


@dataclass(frozen=True)
class Style:
    is_known: bool = False
    """False if the template renders none of the marked conversations."""
    header: re.Pattern[str] | None = None
    """Finds what opens every assistant turn, if anything does."""
    prompt_tail: str = ""
    """What the generation prompt adds to the header, such as `<think>`. It is header too, where it stands."""
    has_prompt: bool = False
    closer: str = ""
    """What closes an assistant turn that a user's turn follows."""
    last_closer: str = ""
    epilogue: str = ""
    """What the template writes at the very end, whoever spoke last. It closes no turn."""
    renders_calls: bool = False


def learn_style(template: Template, with_tools: bool = False) -> Style:
    tools = TOOLS if with_tools else None
    user, assistant, _, next_assistant = two_rounds = _marked("user", "assistant", "user", "assistant")
    openings = (_marked(*roles, first=5) for roles in _OPENINGS)
    opening = next((o for o in openings if render_marked(template, [*o, user, assistant], tools)), None)
    if opening is None:
        return Style()

    def render(*messages: Message, prompt: bool = False) -> Marked | None:
        return render_marked(template, [*opening, *messages], tools, prompt)

    def ending(*messages: Message, prompt: bool = False) -> str:
        marked = render(*messages, prompt=prompt)
        return marked.frames[-1] if marked else ""

    single, double = render(user, assistant), render(*two_rounds)
    called = render(user, stand_in(CALLING_TURN, 1, content=False), stand_in(TOOL_RESULT, 2), next_assistant)
    # What only some answers begin with is no part of the header.
    thought = f"{assistant['content']}\n</think>\n\nYes."
    answers = [assistant | {"content": text} for text in (thought, f"<think>\n{thought}")]
    variants = [render(user, answer) for answer in (*answers, stand_in(assistant, 1, reasoning=True))]
    leads = [marked.before(1) for marked in (single, double, called, *variants) if marked]
    lead = reduce(shared_start, [text for text in leads if text is not None] or [""])

    user_ending, prompt = ending(user), ending(user, prompt=True)
    has_prompt = not user_ending.startswith(prompt)
    if has_prompt:
        lead = shared_start(prompt, lead)
    user_closer = shared_start(lead, user_ending)
    after_question = user_ending[len(shared_start(user_ending, lead)) :]
    header = lead[len(user_closer) :]
    if header_ends_user_turn := not header.strip():
        header, user_closer = user_closer, ""

    last_closer = ending(user, assistant)
    prompted = ending(user, assistant, prompt=True)
    known_closers = [last_closer, user_closer]
    if header.strip() and (found := pattern_of(header).search(prompted)):
        known_closers.append(prompted[: found.start()])
    closer = _closer(double, known_closers) if double else last_closer
    if single and single.marks and single.marks[-1].message != 1:  # Something is repeated after the answer.
        last_closer = closer
    if double and header_ends_user_turn and not has_prompt and shared_end(last_closer, header).strip():
        closer = _without_opener(closer, double.frames[0])
        epilogue = last_closer[len(closer) :]
    else:
        epilogue = _epilogue(last_closer, after_question, template.eos_token)

    # Where answers open in several ways, what they share may stand before a question just as well.
    is_telling = not (double and len(set(leads)) > 1 and pattern_of(header).search(double.before(2) or ""))
    has_header = bool(header.strip()) and is_telling
    return Style(
        is_known=True,
        header=pattern_of(header) if has_header else None,
        prompt_tail=prompt[len(lead) :] if has_prompt and is_telling else "",
        has_prompt=has_prompt,
        closer=closer,
        last_closer=last_closer.removesuffix(epilogue),
        epilogue=epilogue,
        renders_calls=called is not None and any(mark.kind == CALL for mark in called.marks),
    )


def _epilogue(last_closer: str, after_question: str, eos_token: str | None) -> str:
    """The end of `last_closer` that also follows a last question, unless the model needs it to stop."""
    if shared_end(after_question, last_closer) != after_question:
        return ""
    epilogue = shared_end(last_closer, after_question)
    is_needed = not last_closer.removesuffix(epilogue).strip() or (eos_token and eos_token in epilogue)
    return "" if is_needed else epilogue


def _marked(*roles: str, first: int = 0) -> list[Message]:
    return [stand_in({"role": role}, position) for position, role in enumerate(roles, first)]


def _closer(two_rounds: Marked, known_closers: list[str]) -> str:
    """Between an answer and the next question stand a closer and a header. This finds where they meet."""
    between = two_rounds.before(2)
    if between is None:
        between = two_rounds.before(3) or ""
    closer = max((shared_start(between, known) for known in known_closers), key=len)
    if closer.strip() and any(shared_start(known, between) == known for known in known_closers if known):
        return closer
    # This closer is seen nowhere else, so tell it from the header that the first question has too.
    user_header = shared_end(between, two_rounds.before(0) or "")
    rest = between.removesuffix(user_header) if user_header.strip() else ""
    return rest if len(rest.strip()) > len(closer.strip()) else closer if closer.strip() else ""


def _without_opener(closer: str, beginning: str) -> str:
    """Drop a tag with which all headers begin. The text itself begins with that tag, perhaps after BOS."""
    *rest, last = atoms(closer) or [""]
    return (
        "".join(rest) if last in atoms(beginning)[:2] and last.strip() and "".join(rest).strip() else closer
    )
