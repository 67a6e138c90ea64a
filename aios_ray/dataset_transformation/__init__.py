"""open-instruct's `dataset_transformation`, for fine-tuning scripts, on this package's pipeline and cache.

Start with `_api.py`. It parses the arguments (`_config.py`, `_mixer.py`, `_transforms.py`) into a `_call.py`,
which prepares a dataset, has `_table.py` write its rows as an Arrow table, and keeps that in `_store.py`.
"""

from aios_ray.dataset_transformation._api import (
    get_cached_dataset_tulu,
    get_cached_dataset_tulu_with_statistics,
)
from aios_ray.dataset_transformation._columns import (
    ATTENTION_MASK_KEY,
    DATASET_ORIGIN_KEY,
    DEFAULT_SFT_MESSAGES_KEY,
    INPUT_IDS_KEY,
    INPUT_IDS_PROMPT_KEY,
    LABELS_KEY,
    MASKED_TOKEN_VALUE,
    TOKENIZED_SFT_DATASET_KEYS,
    TOKENIZED_SFT_DATASET_KEYS_WITH_SOURCE,
)
from aios_ray.dataset_transformation._config import TokenizerConfig
from aios_ray.dataset_transformation._row_transforms import (
    last_turn_tulu_tokenize_and_truncate_v1,
    sft_filter_v1,
    sft_tokenize_mask_out_prompt_v1,
    sft_tokenize_v1,
    sft_tulu_filter_v1,
    sft_tulu_tokenize_and_truncate_v1,
    sft_tulu_tokenize_without_truncation_v1,
)
from aios_ray.dataset_transformation._visualize import visualize_token, visualize_token_role
from aios_ray.tokenization.templates.registry import CHAT_TEMPLATES

__all__ = [
    "ATTENTION_MASK_KEY",
    "CHAT_TEMPLATES",
    "DATASET_ORIGIN_KEY",
    "DEFAULT_SFT_MESSAGES_KEY",
    "INPUT_IDS_KEY",
    "INPUT_IDS_PROMPT_KEY",
    "LABELS_KEY",
    "MASKED_TOKEN_VALUE",
    "TOKENIZED_SFT_DATASET_KEYS",
    "TOKENIZED_SFT_DATASET_KEYS_WITH_SOURCE",
    "TokenizerConfig",
    "get_cached_dataset_tulu",
    "get_cached_dataset_tulu_with_statistics",
    "last_turn_tulu_tokenize_and_truncate_v1",
    "sft_filter_v1",
    "sft_tokenize_mask_out_prompt_v1",
    "sft_tokenize_v1",
    "sft_tulu_filter_v1",
    "sft_tulu_tokenize_and_truncate_v1",
    "sft_tulu_tokenize_without_truncation_v1",
    "visualize_token",
    "visualize_token_role",
]
