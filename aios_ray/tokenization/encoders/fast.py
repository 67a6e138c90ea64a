"""From text to tokens on fastokens. What it cannot do exactly goes to the reference."""

from collections.abc import Sequence
from itertools import pairwise

import fastokens
import numpy as np

from aios_ray.tokenization.encoders.reference import Cuts, Encoded, ReferenceEncoder, batches, joined
from aios_ray.tokenization.encoders.vocabularies import ByteLevel, SentencePiece, vocabulary_of


class FastEncoder:
    def __init__(self, reference: ReferenceEncoder, vocabulary: ByteLevel | SentencePiece) -> None:
        self._reference, self._normalize = reference, vocabulary.normalize
        self._tokenizer = fastokens.Tokenizer.from_json_str(vocabulary.json)
        self._token_bytes = np.zeros(max(vocabulary.sizes) + 1, np.int32)
        self._token_bytes[list(vocabulary.sizes)] = list(vocabulary.sizes.values())

    @classmethod
    def serving(cls, reference: ReferenceEncoder) -> "FastEncoder | None":
        """Return a fast encoder for the tokenizer of `reference`, or None if fastokens does not serve it."""
        vocabulary = vocabulary_of(reference)
        try:
            return cls(reference, vocabulary) if vocabulary else None
        except ValueError:
            return None

    def encode(self, texts: Sequence[str], cuts: Sequence[Cuts]) -> Encoded:
        return joined([self._encode(texts[batch], cuts[batch]) for batch in batches(texts)])

    def _encode(self, texts: Sequence[str], cuts: Sequence[Cuts]) -> Encoded:
        """Encode one batch. If fastokens cannot, narrow it down to the texts that need the reference."""
        if encoded := self._attempt(texts, cuts):
            return encoded
        if len(texts) == 1:
            return self._reference.encode(texts, cuts)
        edges = sorted({len(texts) * part // 16 for part in range(17)})
        return joined([self._encode(texts[a:b], cuts[a:b]) for a, b in pairwise(edges)])

    def _attempt(self, texts: Sequence[str], cuts: Sequence[Cuts]) -> Encoded | None:
        """Encode on fastokens. Return None unless the tokens' sizes add up to each text's size."""
        normalized_texts, text_edges = [], [0]
        byte_cuts: list[int] = []
        for normalized in map(self._normalize, texts, cuts):
            if normalized is None:
                return None
            text, own_cuts = normalized
            size, own_bytes = (len(text), own_cuts) if text.isascii() else _in_bytes(text, own_cuts)
            normalized_texts.append(text)
            byte_cuts.extend(own_bytes)
            text_edges.append(text_edges[-1] + size)
        try:
            id_bytes, edge_bytes = self._tokenizer.encode_batch_flat(normalized_texts)
        except ValueError:  # Such as a byte that the vocabulary lacks.
            return None
        ids, edges = np.frombuffer(id_bytes, "<u4"), np.frombuffer(edge_bytes, "<u8").astype(np.int64)
        token_edges = np.zeros(len(ids) + 1, np.int64)
        np.cumsum(self._token_bytes.take(ids), out=token_edges[1:])
        if not np.array_equal(token_edges[edges], text_edges):  # Such as a token that strips spaces.
            return None
        first_tokens = np.repeat(edges[:-1], list(map(len, cuts)))
        offsets = token_edges[first_tokens] + np.fromiter(byte_cuts, np.int64)
        following = np.searchsorted(token_edges, offsets)
        begun = following - first_tokens
        return Encoded(ids, np.diff(edges), begun - (token_edges[following] != offsets), begun)


def _in_bytes(text: str, cuts: Cuts) -> tuple[int, Cuts]:
    """Return the size of `text` and the positions of `cuts` in UTF-8."""
    positions = {0: 0}
    for start, end in pairwise([0, *sorted(cuts), len(text)]):
        positions[end] = positions[start] + len(text[start:end].encode())
    return positions[len(text)], [positions[cut] for cut in cuts]
