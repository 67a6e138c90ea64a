import os
import subprocess
import sys

import psutil
import pytest

from aios_ray.cache.build import sharding
from aios_ray.errors import AiosError
from aios_ray.executors import executor, pool
from aios_ray.job import load_job
from aios_ray.pipeline.prepare import prepare
from tests.support.lab import Lab
from tests.support.servers import wait_until


def run_on_pool(function, items, processes):
    with pool.running_on_pool(function, items, processes) as results:
        return list(results)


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
        run_on_pool(refuse, [7], 1)
    with pytest.raises(AiosError, match="died 4 times in a row"):
        run_on_pool(os._exit, [1], 1)


def test_dead_workers_cost_only_their_unfinished_tasks(tmp_path, capsys):
    def die_at_first_sight(item):
        if item % 4 == 3 and not (tmp_path / str(item)).exists():
            (tmp_path / str(item)).touch()
            os._exit(1)
        return -item

    assert sorted(run_on_pool(die_at_first_sight, range(8), 2)) == [(n, -n) for n in range(8)]
    assert "a worker process died" in capsys.readouterr().err


class Loading:
    """Answers with its own process, and with the one that it was preloaded in."""

    loaded_in = None

    def preload(self):
        self.loaded_in = os.getpid()

    def __call__(self, _item):
        return os.getpid(), self.loaded_in


def test_workers_share_what_one_process_has_preloaded_and_end_with_the_work():
    with pool.running_on_pool(Loading(), range(8), 2) as results:
        workers, servers = map(set, zip(*(result for _, result in results), strict=True))
        assert (len(workers), len(servers)) == (2, 1)
        assert servers.isdisjoint([*workers, os.getpid(), None])
        wait_until(lambda: not any(map(is_running, workers | servers)), "the workers' end")


def test_workers_start_at_once_and_get_no_item_until_a_result_is_asked_for(tmp_path):
    class Noting:
        def preload(self):
            (tmp_path / "loading").write_text(str(os.getpid()))
            (tmp_path / "loading").rename(tmp_path / "loaded")

        def __call__(self, name):
            (tmp_path / name).touch()

    with pool.running_on_pool(Noting(), ["item"], 2):
        wait_until((tmp_path / "loaded").exists, "preloading")
    assert not is_running(int((tmp_path / "loaded").read_text()))
    assert not (tmp_path / "item").exists()


def test_workers_end_when_their_driver_is_killed():
    program = """
import time
from aios_ray.executors.pool import running_on_pool
with running_on_pool(abs, range(4), 2) as results:
    print(next(results), flush=True)
    time.sleep(600)
"""
    with psutil.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as driver:
        assert driver.stdout.readline()
        descendants = [process.pid for process in driver.children(recursive=True)]
        driver.kill()
    wait_until(lambda: not any(map(is_running, descendants)), "the workers' end")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_failure_to_load_is_not_taken_for_a_death():
    class Unloadable:
        def preload(self):
            raise ImportError("a library is broken")

    with pool.running_on_pool(Unloadable(), [1, 2], 2) as results, pytest.raises(ImportError, match="broken"):
        list(results)
