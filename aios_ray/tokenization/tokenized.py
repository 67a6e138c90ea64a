"""What tokenizing gives for a list of samples."""

from dataclasses import dataclass
from enum import IntFlag

import numpy as np
from numpy.typing import NDArray

from aios_ray.errors import AiosError
from aios_ray.sources.samples import Bad

TRANSFORM_VERSION = 1
"""Part of every recipe. Raise it with any change that can change a stored row."""

NO_ASSISTANT_TURN = "no assistant turn"
REFUSED = "refused by the template"
TURNS_NOT_FOUND = "turns not found"
NOTHING_TO_TRAIN = "nothing to train"
"""Every answer is empty or has weight 0, or a text is empty. Such a sample is dropped, but is not bad."""


class SampleError(AiosError):
    """The tokenizer cannot take this kind of sample at all. The message goes after a file's name."""


class Flag(IntFlag):
    """What is known of a row beside its tokens. The values are stored."""

    TEXT = 1
    NO_END_MARKER = 2
    SPECIAL_TOKEN = 4
    REASONING_STRIPPED = 8
    PROMPT_NOT_PREFIX = 16
    LEFT_OUT = 32


@dataclass(frozen=True)
class Tokenized:
    """The rows of some samples, joined. Each array but the first two has an entry for each sample.

    A sample that gave no row has length 0.
    """

    tokens: NDArray[np.uint32]
    spans: NDArray[np.int64]
    """`[first, end)` of each trained span, in tokens from its row's start. They never overlap."""
    lengths: NDArray[np.int64]
    span_counts: NDArray[np.int64]
    hashes: NDArray[np.uint64]
    """The hash of each text that was tokenized."""
    flags: NDArray[np.uint8]
    dropped: dict[int, Bad]
