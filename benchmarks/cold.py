"""`aios prepare` as a benchmark runs it, and the tokens that it leaves."""

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

import aios_ray
from aios_ray.cache.read.rows import NOT_TRAINED
from benchmarks.measure import Measured, measure
from tests.support import OLMO2, downloaded, write_job

TOKENIZER = OLMO2


def tokenizer_json() -> Path:
    return downloaded(TOKENIZER) / "tokenizer.json"


class Preparing:
    """One job in `folder`. No row is truncated, since no peer truncates."""

    def __init__(self, folder: Path, source: Path, **tokenizer: object) -> None:
        self.storage, self._scratch = folder / "storage", folder / "scratch"
        data = {"sources": [source], "max_seq_length": 1 << 20}
        self.job = write_job(folder, tokenizer={"name_or_path": TOKENIZER, **tokenizer}, data=data)
        self.result: dict = {}

    def cold(self, executor: str = "auto", env: Mapping[str, str] | None = None) -> Measured:
        """With no shard, no resolved tokenizer and no remembered digest of the input."""
        for folder in (self.storage, self._scratch):
            shutil.rmtree(folder, ignore_errors=True)
        return self._run("built", executor, env)

    def hit(self) -> Measured:
        return self._run("hit", "auto", None)

    def stored_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.storage.rglob("*") if path.is_file())

    def segments(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The ids, labels and row lengths of each shard."""
        dataset = aios_ray.open_dataset(self.result["key"], self.storage)
        for rows in map(dataset.load, dataset.segments):
            yield rows.tokens, np.where(rows.trained, rows.tokens.astype(np.int64), NOT_TRAINED), rows.lengths

    def _run(self, status: str, executor: str, env: Mapping[str, str] | None) -> Measured:
        env = {"AIOS_SCRATCH": str(self._scratch), "RAY_ADDRESS": "", **(env or {})}
        run = measure("-m", "aios_ray", "prepare", self.job, f"data.executor={executor}", "--json", env=env)
        self.result = json.loads(run.output)
        assert self.result["status"] == status
        return run
