"""A seeded walk through everything that can happen to a cache. Rows are always held to a clean build's."""

import random
import shutil
from collections import Counter
from contextlib import suppress

import aios_ray
from aios_ray import folders
from aios_ray.errors import AiosError
from aios_ray.pipeline import maintenance
from aios_ray.storage import StorageError
from tests.cache.build.killed import run_killed
from tests.support.lab import Lab, chats
from tests.support.proxy import FAULTS

MIXES = [
    {"sources": ["data/*.jsonl"]},
    {"sources": [{"path": "data/*.jsonl", "fraction": 1.5, "eval_rows": 3}], "max_seq_length": 40},
    {"sources": ["data/0.jsonl", {"path": "data/*.jsonl", "limit": 25}]},
]


class Chaos:
    def __init__(self, lab, seed, proxy=None):
        self.lab, self.rng, self.proxy = lab, random.Random(seed), proxy
        self.faults, self.comparisons = Counter(), 0
        self._known = {}
        lab.write_files(files=4, rows=10)

    def step(self):
        moves = [self.prepare] * 3 + [
            self.edit,
            self.kill,
            self.damage,
            self.damage,
            self.read,
            self.rm,
            self.gc,
        ]
        self.rng.choice(moves + [self.flaky_store] * 2 * bool(self.proxy))()

    def finish(self):
        for mix in MIXES:
            self.prepare(mix)

    def prepare(self, mix=None):
        mix = mix or self.rng.choice(MIXES)
        dataset = self._prepared(self.lab, mix)
        shutil.rmtree(self.lab.folder / "clean", ignore_errors=True)
        clean = self._prepared(Lab(self.lab.folder, str(self.lab.folder / "clean")), mix)
        self._known[clean.key] = list(clean)
        assert (dataset.key, self._rows(dataset)) == (clean.key, self._known[clean.key])
        self.comparisons += 1

    def read(self):
        """An older dataset may be gone or damaged, but it is never wrong."""
        for key, rows in list(self._known.items())[-3:]:
            with suppress(AiosError):
                assert self._rows(aios_ray.open_dataset(key, self.lab.location)) == rows
                self.comparisons += 1

    def edit(self):
        self.lab.write(f"data/{self.rng.randrange(5)}.jsonl", chats(10, seed=self.rng.randrange(8)))

    def kill(self):
        mix = dict(self.rng.choice(MIXES))
        job = self.lab.job_file(*mix.pop("sources"), **mix)
        if self.rng.random() < 0.25 and not self._has_unreadable():
            killed = run_killed(
                self.rng.randrange(5), "cache", "gc", "--max-size=0", "--storage", self.lab.location
            )
        else:
            self.edit()
            killed = run_killed(self.rng.randrange(14), "prepare", job)
        self.faults["SIGKILL"] += killed

    def damage(self):
        keys = [
            key for key in self.lab.keys("") if not key.startswith("leases/") and self.lab.storage.get(key)
        ]
        if not keys:
            return
        key, how = self.rng.choice(keys), self.rng.choice(["flipped bit", "cut file", "deleted file"])
        data = self.lab.storage.get(key)
        if how == "flipped bit":
            self.lab.flip_bit(key, self.rng.randrange(64, 1 << 20))
        elif how == "cut file":
            self.lab.storage.put(key, data[: self.rng.randrange(len(data))])
        else:
            self.lab.storage.delete([key])
        self.faults[how] += 1

    def rm(self):
        if datasets := maintenance.list_datasets(self.lab.storage):
            maintenance.remove_datasets(self.lab.storage, [self.rng.choice(datasets)["key"]])

    def gc(self):
        """It must not harm a dataset that it keeps."""
        if self._has_unreadable():
            return self.rm()
        sound = self._sound()
        removal = maintenance.collect_garbage(
            self.lab.storage, None, self.rng.choice([None, 40_000, 0]), False
        )
        assert self._sound() == sound - set(removal.datasets)
        return None

    def flaky_store(self):
        """The job may fail while the store does, but only with the store's error."""
        self.edit()
        before, dice = Counter(self.proxy.injected), random.Random(self.rng.random())
        self.proxy.fault = lambda method, path: dice.choice(FAULTS) if dice.random() < 0.15 else None
        try:
            with suppress(StorageError):
                self.prepare()
        finally:
            self.proxy.fault = lambda method, path: None
        self.faults += self.proxy.injected - before

    def _has_unreadable(self):
        return any("error" in dataset for dataset in maintenance.list_datasets(self.lab.storage))

    def _sound(self):
        return {
            report["key"]
            for report in maintenance.verify_datasets(self.lab.storage, [], False)
            if report["ok"]
        }

    @staticmethod
    def _prepared(lab, mix):
        return lab.prepare(
            *mix["sources"], **{name: value for name, value in mix.items() if name != "sources"}
        ).dataset

    @staticmethod
    def _rows(dataset):
        shutil.rmtree(folders.scratch("shards"))  # A good local copy would hide what the store holds.
        return list(dataset)
