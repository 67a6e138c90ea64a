"""Whether a model can learn from a dataset at all, checked before a run is pinned."""

import json
from pathlib import Path

from aios_ray import console
from aios_ray.errors import UsageError
from aios_ray.runs.base_model import ModelOrigin, ModelShape

_SAME_TOKENS = 0.9


def check_length(model: ModelOrigin, shape: ModelShape, longest_row: int) -> None:
    if shape.positions and longest_row > shape.positions:
        problem = f"a row has {longest_row:,} tokens, but {model.name} was made for {shape.positions:,}"
        if not shape.rotary:
            raise UsageError(f"The data does not fit: {problem}. Set data.max_seq_length={shape.positions}.")
        console.warn(f"{problem}. Unless you mean to extend it, set data.max_seq_length={shape.positions}.")


def check_tokenizer(model: ModelOrigin, dataset_tokenizer: Path) -> None:
    """Warn if the dataset has another vocabulary: its ids would train without error, and teach nonsense."""
    own, theirs = _vocabulary(model.fetch(["tokenizer.json"])), _vocabulary(dataset_tokenizer)
    if own and theirs and len(own & theirs) < _SAME_TOKENS * min(len(own), len(theirs)):
        console.warn(
            f"the dataset was tokenized with another vocabulary than that of {model.name}, so its tokens "
            "mean other things to this model. Check tokenizer.name_or_path and data.key."
        )


def _vocabulary(folder: Path) -> set[tuple[str, int]]:
    if not (folder / "tokenizer.json").is_file():
        return set()
    tokens = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    return set(tokens.items()) if isinstance(tokens, dict) else {(t[0], n) for n, t in enumerate(tokens)}
