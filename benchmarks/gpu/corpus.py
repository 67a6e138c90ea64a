"""The real conversations that every side trains on, and a tokenizer that is built from them."""

import random
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from benchmarks.gpu.workloads import STEPS, Workload
from benchmarks.inputs import read_records
from tests.support import write_jsonl
from tests.support.models import built_tokenizer

Messages = list[dict[str, str]]


class Corpus:
    """Conversations in a fixed random order, each with its length in tokens."""

    def __init__(self, source: Path, vocabulary: int) -> None:
        conversations: list[Messages] = [record["messages"] for record in read_records(source)]
        random.Random(0).shuffle(conversations)
        texts = [message["content"] for messages in conversations for message in messages]
        self.tokenizer = built_tokenizer(texts, vocabulary)
        lengths = map(len, self.tokenizer.apply_chat_template(conversations)["input_ids"])
        self._sized = list(zip(conversations, lengths, strict=True))

    def write(self, path: Path, workload: Workload) -> None:
        """Write rows for twice the workload's steps, so that no step is short and no row comes twice."""
        rows, tokens = [], 0
        for messages, length in self._joined(workload.sequence_length) if workload.long_rows else self._sized:
            rows.append({"messages": messages})
            tokens += min(length, workload.sequence_length)
            if tokens >= 2 * STEPS * workload.step_tokens:
                break
        if tokens < (needed := (STEPS + 1) * workload.step_tokens):
            raise ValueError(
                f"The conversations give {tokens:,} tokens of {needed:,}. Use a larger --source."
            )
        write_jsonl(path, rows)

    def _joined(self, most_tokens: int) -> Iterator[tuple[Messages, int]]:
        """Long conversations with their lengths. The template writes each turn alone, so lengths add up."""
        joined: Messages = []
        tokens = 0
        for messages, length in self._sized:
            if messages[0]["role"] == "system" or length > most_tokens:
                continue
            if tokens + length > most_tokens:
                yield joined, tokens
                joined, tokens = [], 0
            joined += messages
            tokens += length


@cache
def load_corpus(source: Path, vocabulary: int) -> Corpus:
    """Workloads share a corpus, since the GPU is idle while its tokenizer is built."""
    return Corpus(source, vocabulary)
