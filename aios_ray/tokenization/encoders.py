"""From text to tokens: `tokenizers` as the reference, and fastokens where it gives the same."""

import json
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import fastokens
import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

_BATCH_CHARACTERS = 1 << 20

Ids = NDArray[np.uint32]
Positions = NDArray[np.int64]


class Encoded(NamedTuple):
    """Several texts' tokens, and where some cuts in those texts fall among them."""

    ids: Ids
    lengths: Positions
    ended: Positions
    """For each cut, how many of its text's tokens end at or before it."""
    begun: Positions
    """For each cut, how many begin before it. One more than `ended` where a token lies across the cut."""


Cuts = Sequence[int]
"""Positions in one text, in characters."""


def joined(parts: Sequence[Encoded]) -> Encoded:
    empty = Encoded(np.empty(0, np.uint32), *[np.empty(0, np.int64)] * 3)
    return Encoded(*map(np.concatenate, zip(empty, *parts, strict=True)))


def _batches(texts: Sequence[str]) -> Iterator[slice]:
    """The libraries need many times a text's size while they work, so they get a little at a time."""
    start = size = 0
    for position, text in enumerate(texts, 1):
        size += len(text)
        if size >= _BATCH_CHARACTERS or position == len(texts):
            yield slice(start, position)
            start, size = position, 0


class ReferenceEncoder:
    def __init__(self, tokenizer_json: str) -> None:
        self.json = tokenizer_json
        self.tokenizer = Tokenizer.from_str(tokenizer_json)
        self.tokenizer.post_processor = None  # It would only trim spaces off the offsets.
        added = self.tokenizer.get_added_tokens_decoder()
        self._swallowing = [number for number, token in added.items() if token.lstrip or token.rstrip]

    def encode(self, texts: Sequence[str], cuts: Sequence[Cuts]) -> Encoded:
        parts = []
        for batch in _batches(texts):
            encode = self.tokenizer.encode_batch if any(cuts[batch]) else self.tokenizer.encode_batch_fast
            encodings = encode(texts[batch], add_special_tokens=False)
            for text, encoding, own_cuts in zip(texts[batch], encodings, cuts[batch], strict=True):
                offsets = self._offsets(text, encoding) if own_cuts else np.empty((0, 2), np.int64)
                ended = np.searchsorted(offsets[:, 1], own_cuts, "right")
                begun = np.searchsorted(offsets[:, 0], own_cuts, "left")
                parts.append(
                    Encoded(np.array(encoding.ids, np.uint32), np.array([len(encoding)]), ended, begun)
                )
        return joined(parts)

    def _offsets(self, text: str, encoding: Encoding) -> Positions:
        """A header's token may swallow white space of the turn beside it, and is still no part of it."""
        offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2)
        for position in np.flatnonzero(np.isin(encoding.ids, self._swallowing)) if self._swallowing else ():
            start, end = offsets[position]
            if core := text[start:end].strip():
                start = text.index(core, start)
                offsets[position] = start, start + len(core)
        return offsets


class FastEncoder:
    """For byte-level BPE. There a token's place follows from the lengths, in bytes, of those before it."""

    def __init__(self, reference: ReferenceEncoder) -> None:
        self._reference = reference
        self._tokenizer = fastokens.Tokenizer.from_json_str(reference.json)
        self._normalizes = bool(_normalizers(reference.tokenizer))

    @classmethod
    def serving(cls, reference: ReferenceEncoder) -> "FastEncoder | None":
        """None for a tokenizer of another kind."""
        tokenizer = reference.tokenizer
        splitting = _settings(tokenizer.pre_tokenizer)
        if '"ByteLevel"' not in splitting or '"add_prefix_space":true' in splitting:
            return None
        if _normalizers(tokenizer) - {"NFC"}:
            return None
        try:
            return cls(reference)
        except ValueError:
            return None

    @cached_property
    def _token_bytes(self) -> NDArray[np.int32]:
        vocab = self._reference.tokenizer.get_vocab()
        sizes = np.zeros(max(vocab.values()) + 1, np.int32)
        sizes[list(vocab.values())] = list(map(len, vocab))  # This vocabulary spells a byte as one character.
        for number, token in self._reference.tokenizer.get_added_tokens_decoder().items():
            sizes[number] = len(token.content.encode())
        return sizes

    def encode(self, texts: Sequence[str], cuts: Sequence[Cuts]) -> Encoded:
        return joined([self._encode(texts[batch], cuts[batch]) for batch in _batches(texts)])

    def _encode(self, texts: Sequence[str], cuts: Sequence[Cuts]) -> Encoded:
        """Narrows a batch that cannot be done fast down to the texts that need the reference."""
        if encoded := self._attempt(texts, cuts):
            return encoded
        if len(texts) == 1:
            return self._reference.encode(texts, cuts)
        edges = sorted({len(texts) * part // 16 for part in range(17)})
        return joined([self._encode(texts[a:b], cuts[a:b]) for a, b in pairwise(edges)])

    def _attempt(self, texts: Sequence[str], cuts: Sequence[Cuts]) -> Encoded | None:
        if self._normalizes and not all(unicodedata.is_normalized("NFC", text) for text in texts):
            return None
        try:
            id_bytes, edge_bytes = self._tokenizer.encode_batch_flat(list(texts))
        except ValueError:  # Such as a byte that the vocabulary lacks.
            return None
        ids, edges = np.frombuffer(id_bytes, "<u4"), np.frombuffer(edge_bytes, "<u8").astype(np.int64)
        token_edges = np.concatenate([[0], np.cumsum(self._token_bytes[ids])])
        text_edges, byte_cuts = [0], []
        for text, own_cuts in zip(texts, cuts, strict=True):
            size, own_bytes = (len(text), own_cuts) if text.isascii() else _in_bytes(text, own_cuts)
            byte_cuts += [text_edges[-1] + cut for cut in own_bytes]
            text_edges.append(text_edges[-1] + size)
        if not np.array_equal(token_edges[edges], text_edges):  # Such as a token that swallows spaces.
            return None
        first_tokens = np.repeat(edges[:-1], list(map(len, cuts)))
        ended = np.searchsorted(token_edges[1:], byte_cuts, "right") - first_tokens
        begun = np.searchsorted(token_edges[:-1], byte_cuts, "left") - first_tokens
        return Encoded(ids, np.diff(edges), ended, begun)


def _in_bytes(text: str, cuts: Cuts) -> tuple[int, Cuts]:
    """The size of `text` and the positions of `cuts` in UTF-8."""
    positions = {0: 0}
    for start, end in pairwise([0, *sorted(cuts), len(text)]):
        positions[end] = positions[start] + len(text[start:end].encode())
    return positions[len(text)], [positions[cut] for cut in cuts]


def _settings(step: object) -> str:
    """A step of a tokenizer, as it stands in `tokenizer.json`."""
    state = step.__getstate__() if step is not None else b"{}"
    assert isinstance(state, bytes)
    return state.decode()


def _normalizers(tokenizer: Tokenizer) -> set[str]:
    settings = json.loads(_settings(tokenizer.normalizer))
    return {step["type"] for step in settings.get("normalizers", [settings]) if step}
