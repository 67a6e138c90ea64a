"""Finding the assistant's turns in the text that an unmodified template gives.

Most templates copy what the messages say between frames that depend only on the conversation's shape. So the
turns are found once for each shape, and a row only has to confirm that its text is that outline, filled in.
"""

from functools import lru_cache

from aios_ray.sources.samples import Conversation
from aios_ray.tokenization.masking.gaps import CACHED_SHAPES, CACHED_TURNS, GapFinder, Located
from aios_ray.tokenization.masking.outline import Outline, Shape, blanks_for, taken_apart
from aios_ray.tokenization.templates.template import Refusal, Template


class TurnFinder:
    def __init__(self, template: Template, fast: bool) -> None:
        self.template = template
        self._render_fast = template.fast_renderer() if fast else None
        self._outline = lru_cache(CACHED_SHAPES)(self._draw_outline)
        # Tools can change everything: they select another of a tokenizer's named templates.
        self._gaps = lru_cache(2)(lambda with_tools: GapFinder(template, with_tools))

    def locate(self, conversation: Conversation) -> Located | None:
        """None if the turns cannot be established. Raises `Refusal` where the template does."""
        messages, tools = conversation
        filled = None
        if tools is None and len(messages) <= CACHED_TURNS:
            shape, phrases = taken_apart(messages)
            if shape and (outline := self._outline(shape)):
                filled = outline.filled(phrases)
                # The fast engine only ever confirms text that Jinja2's frames gave.
                if self._render_fast and self._render_fast(messages) == filled.text:
                    return filled
        text = self.template.render(conversation)
        if filled and text == filled.text:
            return filled
        return self._gaps(tools is not None).locate(conversation, text)

    def _draw_outline(self, shape: Shape) -> Outline | None:
        messages, phrases = blanks_for(shape)
        conversation = Conversation(messages)
        try:
            located = self._gaps(False).locate(conversation, self.template.render(conversation))
        except Refusal:
            return None
        return Outline(located, phrases) if located else None
