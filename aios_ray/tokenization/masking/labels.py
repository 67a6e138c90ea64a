"""Which characters of a sample are trained."""

import re
from collections.abc import Sequence

import msgspec

from aios_ray.job.data import TrainOn
from aios_ray.sources.samples import Bad, Conversation, Message, Sample
from aios_ray.tokenization.masking.gaps import Located
from aios_ray.tokenization.masking.turns import TurnFinder
from aios_ray.tokenization.templates.template import Refusal, Template, reasoning_of
from aios_ray.tokenization.tokenized import (
    NO_ASSISTANT_TURN,
    NOTHING_TO_TRAIN,
    REFUSED,
    TURNS_NOT_FOUND,
    Flag,
    SampleError,
)


class Labelled(msgspec.Struct, frozen=True, gc=False):
    text: str
    cuts: list[int]
    """Three for each trained stretch: its start, its end, and the end of the generation prompt, or 0."""
    flags: int


class Labeller:
    def __init__(
        self, template: Template | None, train_on: TrainOn, special_tokens: Sequence[str], fast: bool
    ) -> None:
        self.finder = TurnFinder(template, fast) if template else None
        self._train_on = train_on
        self._special = re.compile("|".join(map(re.escape, special_tokens)) or "(?!)")

    def label(self, sample: Sample) -> Labelled | Bad:
        if isinstance(sample, Conversation):
            try:
                return self._conversation(sample)
            except Refusal as refusal:
                return Bad(REFUSED, " ".join(str(refusal).split())[:300])
        if isinstance(sample, Bad):
            return sample
        if not sample.strip():
            return Bad(NOTHING_TO_TRAIN, "the text is empty")
        return Labelled(
            sample, [], Flag.TEXT | Flag.SPECIAL_TOKEN if self._special.search(sample) else Flag.TEXT
        )

    def _conversation(self, conversation: Conversation) -> Labelled | Bad:
        if self.finder is None:
            raise SampleError(
                "it holds conversations, but the tokenizer has no chat template. "
                "Set tokenizer.chat_template to a .jinja file or a name such as tulu."
            )
        messages = conversation.messages
        flags, answers, trained = 0, [], set()
        for number, message in enumerate(messages):
            if self._special.search(message["content"]):
                flags = Flag.SPECIAL_TOKEN.value
            if message["role"] == "assistant":
                answers.append(number)
                if "weight" not in message:
                    trained.add(number)
        if self._train_on == "all" and len(trained) == len(answers):
            text = self.finder.template.render(conversation)
            return Labelled(text, [0, len(text), 0], flags) if text else Bad(NOTHING_TO_TRAIN)
        if not answers:
            roles = ", ".join(dict.fromkeys(message["role"] for message in messages))
            return Bad(NO_ASSISTANT_TURN, f"its roles are: {roles[:100]}")

        located = self.finder.locate(conversation)
        if located is None or not located.turns:
            return Bad(TURNS_NOT_FOUND, "the template's text does not show where the answers are")
        if self._train_on == "last_assistant":
            trained &= {answers[-1]}
        cuts = self._cuts(located, trained)
        if not cuts:
            return Bad(NOTHING_TO_TRAIN, "its answers are empty or have weight 0")
        return Labelled(located.text, cuts, flags | _findings(located, messages, trained))

    def _cuts(self, located: Located, trained: set[int]) -> list[int]:
        if self._train_on == "all":
            skipped = [turn for turn in located.turns if turn.message not in trained]
            starts, ends = [0, *(t.end for t in skipped)], [*(t.start for t in skipped), len(located.text)]
            return [cut for a, b in zip(starts, ends, strict=True) if a < b for cut in (a, b, 0)]
        cuts: list[int] = []
        for turn in located.turns:
            if turn.message in trained and turn.start < turn.end:
                cuts += turn.start, turn.end, turn.prompt_end
        return cuts


def _findings(located: Located, messages: list[Message], trained: set[int]) -> int:
    flags = Flag.LEFT_OUT.value if located.leaves_out else 0
    for turn in located.turns:
        if not turn.closed and turn.message in trained:
            flags |= Flag.NO_END_MARKER.value
    if located.rewritten and _strips_reasoning(located, messages, trained):
        flags |= Flag.REASONING_STRIPPED.value
    return flags


def _strips_reasoning(located: Located, messages: list[Message], trained: set[int]) -> bool:
    text = located.text
    kept = {t.message for t in located.turns if _reasoning(messages[t.message]) in text[t.start : t.end]}
    return any(_reasoning(messages[n]) for n in trained - kept)


def _reasoning(message: Message) -> str:
    """The first line of the message's reasoning, if it has any."""
    reasoning = reasoning_of(message)
    if not isinstance(reasoning, str):
        thought, closed, _ = message["content"].partition("</think>")
        reasoning = thought.rpartition("<think>")[2] if closed else ""
    return reasoning.strip()[:200].partition("\n")[0].strip()
