"""Where tasks run."""

import pytest

from aios_ray.executors import executor
from aios_ray.executors.executor import Executor


@pytest.mark.parametrize(
    ("setting", "address", "tasks", "seconds", "stage", "place"),
    [
        ("auto", None, 2, 3, "tokenize", "inline"),
        ("auto", None, 1, 3000, "tokenize", "inline"),
        ("auto", None, 9, 10, "tokenize", "pool"),
        ("auto", None, 9, 100_000, "tokenize", "pool"),
        ("auto", None, 9, 10, "plan", "pool"),
        ("auto", None, 9, 10, "blocks", "inline"),
        ("auto", None, 9, 100, "blocks", "pool"),
        ("auto", "head:6379", 9, 0.5, "tokenize", "inline"),
        ("auto", "head:6379", 1, 2, "tokenize", "ray"),
        ("auto", "head:6379", 9, 2, "plan", "inline"),
        ("auto", "head:6379", 9, 2, "blocks", "ray"),
        ("ray", None, 1, 0, "tokenize", "ray"),
        ("ray", None, 0, 0, "tokenize", "inline"),
        ("ray", None, 9, 1, "plan", "inline"),
        ("ray", None, 9, 100, "plan", "ray"),
        ("direct", "head:6379", 9, 1000, "tokenize", "inline"),
    ],
)
def test_the_place_follows_the_setting_the_cluster_and_the_work(
    monkeypatch, setting, address, tasks, seconds, stage, place
):
    monkeypatch.setattr(executor, "usable_cores", lambda: 2)
    monkeypatch.setenv("RAY_ADDRESS", address or "")
    assert Executor(setting).place(tasks, seconds, stage) == place


def test_a_caller_can_keep_off_a_given_cluster(monkeypatch):
    monkeypatch.setattr(executor, "usable_cores", lambda: 2)
    monkeypatch.setenv("RAY_ADDRESS", "head:6379")
    assert Executor(use_cluster=False).place(9, 100, "tokenize") == "pool"
