import random

import pytest

from aios_ray.executors.executor import Executor
from aios_ray.job import load_job
from aios_ray.pipeline.prepare import prepare
from tests.support import chat, write_job, write_jsonl
from tests.support.models import WORDS, tokenizer


@pytest.fixture(scope="package")
def dataset(tmp_path_factory):
    """Three sources: a large one in several shards, a small one that repeats, and one of long rows."""
    folder, pick = tmp_path_factory.mktemp("mix"), random.Random(0)
    tokenizer().save_pretrained(folder / "tokenizer")

    def source(name, rows, words):
        said = (" ".join(pick.choices(WORDS, k=pick.randint(1, words))) for _ in range(rows))
        return write_jsonl(folder / name, [chat(f"{name} {n}", text) for n, text in enumerate(said)])

    sources = [
        {"path": source("large.jsonl", 1200, 20), "fraction": 3.0, "eval_rows": 30},
        {"path": source("small.jsonl", 100, 8), "fraction": 2.5},
        {"path": source("long.jsonl", 400, 150), "eval_rows": 10},
    ]
    job = write_job(
        folder, tokenizer={"name_or_path": "tokenizer"}, data={"sources": sources, "max_seq_length": 256}
    )
    return prepare(load_job(job), Executor("direct")).dataset
