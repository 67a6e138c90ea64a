"""Loading a tokenizer's encoders, which takes longer than tokenizing a few pieces does."""

from contextlib import suppress
from pathlib import Path

import msgspec
from tokenizers import Tokenizer

from aios_ray.tokenization.encoders.fast import FastEncoder
from aios_ray.tokenization.encoders.reference import ReferenceEncoder

_preloaded: list[tuple[dict[str, msgspec.Raw], ReferenceEncoder, FastEncoder | None]] = []


def load_encoders(tokenizer_json: bytes, fast: bool) -> tuple[ReferenceEncoder, FastEncoder | None]:
    """Return the reference encoder, and the fast one if that is wanted and serves this kind of tokenizer."""
    if _preloaded:
        sections, reference, fast_encoder = _preloaded.pop()
        if sections == _encoding_sections(tokenizer_json):
            return reference, fast_encoder if fast else None
    reference = ReferenceEncoder(tokenizer_json.decode())
    return reference, FastEncoder.serving(reference) if fast else None


def preload_encoders(path: Path) -> None:
    """Load the encoders of a model's own `tokenizer.json`, while transformers is still resolving it.

    `load_encoders` returns them only if the resolved tokenizer turns out to be the same, byte for byte.
    """
    with suppress(Exception):  # `tokenizers` raises no narrower type. Resolving reports a bad file.
        tokenizer = Tokenizer.from_file(str(path))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        reference = ReferenceEncoder(tokenizer.to_str(pretty=True), tokenizer)
        sections = _encoding_sections(reference.json.encode())
        _preloaded[:] = [(sections, reference, FastEncoder.serving(reference))]


def _encoding_sections(tokenizer_json: bytes) -> dict[str, msgspec.Raw]:
    """Return the unparsed sections of `tokenizer.json`, but for the two that the encoders never run."""
    sections = msgspec.json.decode(tokenizer_json, type=dict[str, msgspec.Raw])
    return {name: raw for name, raw in sections.items() if name not in ("post_processor", "decoder")}
