"""Joining labelled texts and their tokens into rows."""

import numpy as np
import xxhash

from aios_ray.sources.samples import Bad
from aios_ray.tokenization.encoders.reference import Encoded
from aios_ray.tokenization.masking.labels import LabelledText
from aios_ray.tokenization.tokenized import NOTHING_TO_TRAIN, Flag, SampleError, Tokenized
from aios_ray.tokenization.tokenizer.bundle import Facts


def assemble(
    results: list[LabelledText | Bad], rows: list[LabelledText], encoded: Encoded, facts: Facts
) -> Tokenized:
    """Turn trained spans of characters into spans of tokens, and give every sample its entry.

    `results` has an entry for each sample. `rows` are its labelled ones, and `encoded` their tokens.
    """
    flags = np.array([row.flags for row in rows], np.uint8)
    is_text = flags & Flag.TEXT.value > 0
    tokens, lengths = _add_bos_and_eos(encoded, is_text, facts)

    # A token is trained if it overlaps a trained span of the text.
    owners = np.repeat(np.arange(len(rows)), [len(row.span_offsets) // 3 for row in rows])
    ended, begun = encoded.ended.reshape(-1, 3), encoded.begun.reshape(-1, 3)
    flags[owners[ended[:, 2] < begun[:, 2]]] |= Flag.PROMPT_NOT_PREFIX.value
    firsts, ends = ended[:, 0].copy(), begun[:, 1]
    firsts[1:] = np.where(owners[1:] == owners[:-1], np.maximum(firsts[1:], ends[:-1]), firsts[1:])

    texts = np.flatnonzero(is_text)
    owners = np.concatenate([owners, texts])
    spans = np.column_stack([np.r_[firsts, np.zeros_like(texts)], np.r_[ends, lengths[texts]]])
    order = np.argsort(owners, kind="stable")
    order = order[spans[order, 0] < spans[order, 1]]
    span_counts = np.bincount(owners[order], minlength=len(rows))

    positions = np.flatnonzero([isinstance(result, LabelledText) for result in results])
    dropped = {n: result for n, result in enumerate(results) if isinstance(result, Bad)}
    if not span_counts.all():  # A tokenizer may make nothing of an answer, such as one that is a space.
        dropped |= dict.fromkeys(positions[span_counts == 0].tolist(), Bad(NOTHING_TO_TRAIN))
        tokens, lengths = tokens[np.repeat(span_counts > 0, lengths)], lengths * (span_counts > 0)

    def by_sample(values: np.ndarray, dtype: type[np.integer]) -> np.ndarray:
        spread = np.zeros(len(results), dtype)
        spread[positions] = values
        return spread

    hashes = np.array([xxhash.xxh3_64_intdigest(row.text.encode()) for row in rows], np.uint64)
    return Tokenized(
        tokens=tokens,
        spans=spans[order],
        lengths=by_sample(lengths, np.int64),
        span_counts=by_sample(span_counts, np.int64),
        hashes=by_sample(hashes, np.uint64),
        flags=by_sample(flags, np.uint8),
        dropped=dict(sorted(dropped.items())),
    )


def _add_bos_and_eos(encoded: Encoded, is_text: np.ndarray, facts: Facts) -> tuple[np.ndarray, np.ndarray]:
    """Give each text the tokenizer's BOS and one EOS, unless it spells them out itself."""
    if not is_text.any():
        return encoded.ids, encoded.lengths
    if facts.eos_id is None:
        raise SampleError(
            "it holds texts, but the tokenizer has no EOS token to end them. Set eos_token in its files."
        )
    ends = np.cumsum(encoded.lengths)
    starts, is_empty = ends - encoded.lengths, encoded.lengths == 0
    ids = np.append(encoded.ids, 0)
    lacks_eos = is_text & (is_empty | (ids[ends - 1] != facts.eos_id))
    lacks_bos = is_text & (facts.text_bos_id is not None) & (is_empty | (ids[starts] != facts.text_bos_id))
    lacks = np.column_stack([lacks_bos, lacks_eos])
    markers = np.broadcast_to([facts.text_bos_id or 0, facts.eos_id], lacks.shape)[lacks]
    return np.insert(
        encoded.ids, np.column_stack([starts, ends])[lacks], markers
    ), encoded.lengths + lacks.sum(1)
