"""The kinds of vocabulary that fastokens serves, and the size of each one's tokens.

fastokens gives no offsets. So a token's offset must follow from the sizes, in bytes, of those before it.
"""

import json
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

import msgspec

from aios_ray.tokenization.encoders.reference import Cuts, ReferenceEncoder

_SPACE = "▁"
_SPACE_AS_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_MARK_IN_FRONT = {"type": "Prepend", "prepend": _SPACE}
_NO_OP_SPLIT = {
    "type": "Split",
    "pattern": {"String": " "},
    "behavior": "MergedWithPrevious",
    "invert": False,
}
"""Gemma's pre-tokenizer, which does nothing: the normalizer has left no space for it to find."""
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_BEFORE_SPACE = re.compile(f"([^{_SPACE}]){_SPACE}")


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[Any]
    """A list in a Unigram model."""


class _TokenizerFile(msgspec.Struct):
    model: _Model


class ByteLevel:
    """As in GPT-2, OLMo, SmolLM2, Llama 3 and Qwen: each character of a token stands for one byte."""

    def __init__(self, reference: ReferenceEncoder, normalizes: bool) -> None:
        self.json = reference.json
        self._normalizes = normalizes
        self.sizes = {number: len(token) for token, number in _vocab(reference).items()}
        self.sizes |= {number: len(token.content.encode()) for number, token in reference.added.items()}

    def normalize(self, text: str, cuts: Cuts) -> tuple[str, Cuts] | None:
        """Return the text that the tokens will add up to and the cuts in it, or None for the reference."""
        return None if self._normalizes and not unicodedata.is_normalized("NFC", text) else (text, cuts)


class SentencePiece:
    """As in Llama 2, Mistral and Gemma: `▁` is a space, and `<0x0A>` a byte that has no token of its own.

    `prefixed` says which segments between added tokens get a space in front: `never`, the `first` or
    `always` unless they begin with one, or `even` then. That is done here, where it can move the cuts.
    """

    def __init__(self, reference: ReferenceEncoder, prefixed: str) -> None:
        vocab, self._prefixed = _vocab(reference), prefixed
        added = sorted((token.content for token in reference.added.values()), key=len, reverse=True)
        self._added = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self.sizes = {
            number: 1 if _BYTE_TOKEN.fullmatch(token) else len(token.replace(_SPACE, " ").encode())
            for token, number in vocab.items()
        }
        # No merge crosses from a word into the space after it, unless some token holds such a pair. Cutting
        # there changes no token, and lets fastokens cache words.
        joining = re.escape("".join({c for token in vocab for c in _BEFORE_SPACE.findall(token)}))
        word = f"{_SPACE}+[^{_SPACE}]*|[^{_SPACE}]+"
        pattern = f"(?:{word})(?:(?<=[{joining}]){_SPACE}+[^{_SPACE}]*)*" if joining else word
        split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        steps = {"normalizer": _SPACE_AS_MARK, "pre_tokenizer": split, "decoder": None}
        self.json = json.dumps(json.loads(reference.json) | steps)

    def normalize(self, text: str, cuts: Cuts) -> tuple[str, Cuts] | None:
        if _SPACE in text:
            return None
        if self._prefixed == "never":
            return text, cuts
        starts = [
            start
            for start in self._segments(text)
            if (self._prefixed != "first" or start == 0) and (self._prefixed == "even" or text[start] != " ")
        ]
        spaced = " ".join(text[start:end] for start, end in zip([0, *starts], [*starts, None], strict=True))
        return spaced, [cut + bisect_left(starts, cut) for cut in cuts]

    def _segments(self, text: str) -> Iterator[int]:
        start = 0
        for token in self._added.finditer(text):
            if token.start() > start:
                yield start
            start = token.end()
        if start < len(text):
            yield start


def vocabulary_of(reference: ReferenceEncoder) -> ByteLevel | SentencePiece | None:
    """Return the kind of the tokenizer's vocabulary, or None if fastokens does not serve it."""
    normalizers = _steps(reference.tokenizer.normalizer, "normalizers")
    splitters = _steps(reference.tokenizer.pre_tokenizer, "pretokenizers")
    if any(step["type"] == "ByteLevel" for step in splitters):
        is_plain = not any(step.get("add_prefix_space") for step in splitters)
        is_plain &= all(step["type"] == "NFC" for step in normalizers)
        return ByteLevel(reference, normalizes=bool(normalizers)) if is_plain else None
    match normalizers, splitters:
        case [], [{"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}]:
            prefixed = scheme
        case _ if normalizers == [_SPACE_AS_MARK] and splitters in ([], [_NO_OP_SPLIT]):
            prefixed = "never"
        case _ if normalizers == [_MARK_IN_FRONT, _SPACE_AS_MARK] and not splitters:
            prefixed = "even"
        case _:
            return None
    return SentencePiece(reference, prefixed) if _is_plain_sentencepiece(reference, prefixed) else None


def _is_plain_sentencepiece(reference: ReferenceEncoder, prefixed: str) -> bool:
    """Tell whether every byte has a token, and a space that is put in changes no other token."""
    model, vocab = reference.tokenizer.model, _vocab(reference)
    return (
        getattr(model, "byte_fallback", False)
        and not model.ignore_merges
        and all(f"<0x{byte:02X}>" in vocab or (byte < 128 and chr(byte) in vocab) for byte in range(256))
        and not any(len(token) > 6 and _BYTE_TOKEN.search(token) for token in vocab)
        and not any(
            token.lstrip
            or token.rstrip
            or token.single_word
            or (prefixed != "never" and (token.normalized or " " in token.content))
            for token in reference.added.values()
        )
    )


def _vocab(reference: ReferenceEncoder) -> dict[str, int]:
    """Return what `get_vocab` does, several times as fast."""
    vocab = msgspec.json.decode(reference.json, type=_TokenizerFile).model.vocab
    if not isinstance(vocab, dict):
        return reference.tokenizer.get_vocab()
    return vocab | {token.content: number for number, token in reference.added.items()}


def _steps(stage: object, key: str) -> list[dict[str, Any]]:
    """Return the steps of a tokenizer's stage, as they stand in `tokenizer.json`."""
    state = stage.__getstate__() if stage is not None else b"{}"
    assert isinstance(state, bytes)
    settings = json.loads(state)
    return [step for step in settings.get(key, [settings]) if step]
