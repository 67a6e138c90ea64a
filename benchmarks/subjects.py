"""The random-weight Llama models that the CPU benchmark trains, with their tokenizers and rows."""

import random
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from benchmarks.inputs import read_records
from tests.support import SMOLLM2, write_jsonl

LONGEST_ROW = 1024
"""Where TRL cuts rows by default. Longer ones are left out, so that no side cuts any."""


class Size(NamedTuple):
    shape: dict[str, int]
    rows: int
    sequence_length: int
    sequences_a_step: int
    sequences_a_pass: int


def _shape(vocabulary: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int) -> dict[str, int]:
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


SIZES = {
    # Two sequences hold about as many tokens as the eight rows of TRL's default step.
    "small": Size(_shape(49_152, 128, 512, 12, 2, 1), 16, 1024, 2, 1),
    "135m": Size(_shape(49_152, 576, 1536, 30, 9, 3), 16, 1024, 2, 1),
}


def write_subject(folder: Path, size: Size) -> tuple[Path, Path]:
    """The model's folder, and a file of real conversations."""
    records, tokenizer = read_records(), transformers.AutoTokenizer.from_pretrained(SMOLLM2)

    def fits(record: dict) -> bool:
        return len(tokenizer.apply_chat_template(record["messages"])["input_ids"]) <= LONGEST_ROW

    random.Random(0).shuffle(records)
    chosen = [{"messages": record["messages"]} for record in islice(filter(fits, records), size.rows)]

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **size.shape, tie_word_embeddings=True, max_position_embeddings=size.sequence_length
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return folder / "model", write_jsonl(folder / "conversations.jsonl", chosen)
