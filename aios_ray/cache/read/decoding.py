"""A row as people read it: each token's text, and whether it is trained."""

from functools import lru_cache
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from aios_ray.cache.read.dataset import Dataset
from aios_ray.cache.read.rows import NOT_TRAINED


def decode_row(dataset: Dataset, row: int) -> list[tuple[str, bool]]:
    """Return the text of each of the row's tokens, and whether it is trained.

    A token that holds only the start of a character has no text; the one that completes it has it all.
    """
    tokenizer, stream = _tokenizer(dataset.tokenizer_folder()), DecodeStream(skip_special_tokens=False)
    values = dataset[row]
    return [
        (stream.step(tokenizer, token) or "", label != NOT_TRAINED)
        for token, label in zip(values["input_ids"], values["labels"], strict=True)
    ]


@lru_cache(maxsize=1)
def _tokenizer(folder: Path) -> Tokenizer:
    return Tokenizer.from_file(str(folder / "tokenizer.json"))
