"""The real conversations that every side trains on, and a tokenizer that is built from them."""

import random
from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu.workloads import STEPS, Workload
from benchmarks.inputs import read_records
from tests.models import built_tokenizer
from tests.support import write_jsonl

Messages = list[dict[str, str]]


class Corpus:
    def __init__(self, source: Path, vocabulary: int) -> None:
        self._conversations: list[Messages] = [record["messages"] for record in read_records(source)]
        random.Random(0).shuffle(self._conversations)
        texts = [message["content"] for messages in self._conversations for message in messages]
        self.tokenizer = built_tokenizer(texts, vocabulary)

    def write(self, path: Path, workload: Workload) -> None:
        """Write rows for twice the workload's steps, so that no step is short and no row comes twice."""
        rows, tokens = [], 0
        for messages, length in (
            self._joined(workload.sequence_length) if workload.long_rows else self._sized()
        ):
            rows.append({"messages": messages})
            tokens += min(length, workload.sequence_length)
            if tokens >= 2 * STEPS * workload.step_tokens:
                break
        if tokens < (needed := (STEPS + 1) * workload.step_tokens):
            raise ValueError(
                f"The conversations give {tokens:,} tokens of {needed:,}. Use a larger --source."
            )
        write_jsonl(path, rows)

    def _sized(self) -> Iterator[tuple[Messages, int]]:
        for messages in self._conversations:
            yield messages, len(self.tokenizer.apply_chat_template(messages)["input_ids"])

    def _joined(self, most_tokens: int) -> Iterator[tuple[Messages, int]]:
        """Long conversations with their lengths. The template writes each turn alone, so lengths add up."""
        joined: Messages = []
        tokens = 0
        for messages, length in self._sized():
            if messages[0]["role"] == "system" or length > most_tokens:
                continue
            if tokens + length > most_tokens:
                yield joined, tokens
                joined, tokens = [], 0
            joined += messages
            tokens += length
