"""Downloads the tokenizers that the tests use, which then run without a network."""

from aios_ray.job import TokenizerSettings
from aios_ray.tokenization.tokenizer.spec import find_tokenizer
from tests.support import TOKENIZERS

for name in TOKENIZERS:
    find_tokenizer(name, "main", TokenizerSettings())
