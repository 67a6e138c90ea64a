"""The column `input_ids_prompt`: all but the last message, and the generation prompt."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from aios_ray.errors import AiosError
from aios_ray.sources.samples import Conversation
from aios_ray.tokenization.encoders.reference import Ids, ReferenceEncoder
from aios_ray.tokenization.templates.template import TemplateRenderError
from aios_ray.tokenization.tokenizer.bundle import Bundle


class PromptEncoder:
    def __init__(self, bundle: Bundle) -> None:
        self._template = bundle.template()
        self._encoder = ReferenceEncoder(bundle.tokenizer_json)

    def prompts(self, samples: Sequence[Any]) -> list[Ids]:
        """Return the prompt's tokens for each sample. A sample that is no conversation has none."""
        texts = [self._text(sample) if isinstance(sample, Conversation) else "" for sample in samples]
        encoded = self._encoder.encode(texts, [()] * len(texts))
        return np.split(encoded.ids, np.cumsum(encoded.lengths)[:-1])

    def tokens(self, conversation: Conversation) -> Ids:
        """Return the tokens of the whole conversation."""
        assert self._template
        return self._encoder.encode([self._template.render(conversation)], [()]).ids

    def _text(self, conversation: Conversation) -> str:
        assert self._template
        try:
            return self._template.render(
                Conversation(conversation.messages[:-1] or conversation.messages), True
            )
        except TemplateRenderError as refusal:
            raise AiosError(
                f"The chat template refuses a conversation without its last message ({refusal}), so there is "
                "no input_ids_prompt. Use last_turn_tulu_tokenize_and_truncate_v1, which needs none."
            ) from None
