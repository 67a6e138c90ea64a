import os

import pytest

from aios_ray.cache.build import sharding
from aios_ray.errors import AiosError
from aios_ray.executors import executor, pool
from aios_ray.job import load_job
from aios_ray.pipeline.prepare import prepare
from tests.support.lab import Lab


def test_middling_work_runs_on_processes_and_gives_the_same_rows(lab, monkeypatch):
    paths = lab.write_files()
    expected = Lab(lab.folder, str(lab.folder / "direct")).rows()
    monkeypatch.setattr(executor, "usable_cores", lambda: 2)
    monkeypatch.setitem(sharding._BYTES_A_SECOND, "auto", sum(path.stat().st_size for path in paths) / 10)
    monkeypatch.setattr(executor.Executor, "connect_to_ray", lambda _: pytest.fail("started Ray"))
    monkeypatch.setattr(
        "aios_ray.cache.build.tokenize_task.tokenized", lambda *_: pytest.fail("tokenized in this process")
    )
    with executor.Executor() as auto:
        assert list(prepare(load_job(lab.job_file()), auto).dataset) == expected


def test_a_failure_arrives_as_one_message():
    def refuse(item):
        raise AiosError(f"{item} is wrong.")

    with pytest.raises(AiosError, match=r"^7 is wrong\.$"):
        list(pool.run_on_pool(refuse, [7], 1))
    with pytest.raises(AiosError, match="died 4 times in a row"):
        list(pool.run_on_pool(os._exit, [1], 1))


def test_dead_workers_cost_only_their_unfinished_tasks(tmp_path, capsys):
    def die_at_first_sight(item):
        if item % 4 == 3 and not (tmp_path / str(item)).exists():
            (tmp_path / str(item)).touch()
            os._exit(1)
        return -item

    assert sorted(pool.run_on_pool(die_at_first_sight, range(8), 2)) == [(n, -n) for n in range(8)]
    assert "a worker process died" in capsys.readouterr().err
