"""The embedded Ray, and addresses that lead nowhere."""

import json
import os
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from aios_ray.executors.process_cleanup import ProcessCleanup
from aios_ray.executors.signals import postponed_signals
from tests.support import aios, need
from tests.support.lab import Lab
from tests.support.servers import free_port, wait_until

SECOND_ADDRESS = "192.0.2.1"


def marked(mark):
    """The live processes that have inherited `mark`."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TEST_MARK") == mark:
                found.append(process)
    return found


def start(lab, mark, *prefix):
    command = [*prefix, sys.executable, "-m", "aios_ray", "prepare", lab.job_file(executor="ray"), "--json"]
    # Ray renames its workers, which would overwrite the environment that `marked` reads.
    env = {**os.environ, "TEST_MARK": mark, "SPT_NOENV": "1"}
    return subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
    )


def test_embedded_ray_keeps_to_loopback_and_leaves_nothing(isolated, lab):
    # In a network of its own, with a second address that leads nowhere, so that a wider listener would show.
    setup = (
        f'PATH=$PATH:/usr/sbin; ip link set lo up && ip address add {SECOND_ADDRESS}/32 dev lo && exec "$@"'
    )
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", setup, "sh"]
    need(
        sys.platform == "linux" and not subprocess.run([*prefix, "true"]).returncode,
        "this test makes network namespaces: run it on Linux, as root or with user namespaces",
    )
    lab.write_files()
    mark, listening, calls_out = uuid.uuid4().hex, set(), set()
    job = start(lab, mark, *prefix)

    def has_ended():
        with suppress(psutil.Error, OSError):
            if Path(f"/proc/{job.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink():
                for table in Path(f"/proc/{job.pid}/net").glob("tcp*"):
                    sockets = [line.split() for line in table.read_text().splitlines()]
                    listening.update(fields[1].partition(":")[0] for fields in sockets if fields[3] == "0A")
                names, counts = map(str.split, Path(f"/proc/{job.pid}/net/snmp").read_text().splitlines()[:2])
                calls_out.add(counts[names.index("OutNoRoutes")])
        return job.poll() is not None

    wait_until(has_ended, "the job", seconds=400)
    output, errors = job.communicate()
    assert json.loads(output)["shards_built"] == 3
    assert {line.split()[0] for line in errors.decode().splitlines()} == {
        "Dataset",
        "Starting",
        "Tokenizing:",
    }
    assert listening
    assert calls_out == {"0"}
    assert all(address.endswith("0100007F") for address in listening), listening
    assert marked(mark) == []
    assert lab.rows() == Lab(lab.folder, str(lab.folder / "direct")).rows()


@pytest.mark.parametrize(("when", "number"), [("raylet", signal.SIGINT), ("ray::", signal.SIGTERM)])
def test_a_stopped_job_leaves_no_process_and_no_lease(isolated, lab, when, number):
    lab.write_files()
    lab.prepare("data/0.jsonl")
    mark = uuid.uuid4().hex
    job = start(lab, mark)

    def is_running():
        with suppress(psutil.Error):
            return any(process.name().startswith(when) for process in marked(mark))

    wait_until(is_running, when, seconds=400)
    (os.killpg if number == signal.SIGINT else os.kill)(job.pid, number)
    _, errors = job.communicate()
    assert job.returncode == 128 + number
    assert b"Traceback" not in errors
    assert (marked(mark), lab.keys("leases")) == ([], [])


@pytest.mark.parametrize(("signals", "done"), [(1, [0, "all"]), (2, [0])])
def test_one_signal_waits_for_ray_to_start_and_a_second_does_not(signals, done):
    steps, before = [], signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt), postponed_signals():
        for number in range(signals):
            signal.raise_signal(signal.SIGINT)
            steps.append(number)
        steps.append("all")
    assert (steps, signal.getsignal(signal.SIGTERM)) == (done, before)


def test_an_orphan_is_ended_too_but_no_earlier_child():
    mark = uuid.uuid4().hex
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as earlier:
        cleanup = ProcessCleanup()
        with cleanup.marking():
            subprocess.run(f"TEST_MARK={mark} sleep 60 &", shell=True)
        cleanup.shut_down_and_kill(lambda: wait_until(lambda: marked(mark), "the orphan"))
        assert (marked(mark), earlier.poll()) == ([], None)


def test_a_program_can_start_ray_again_and_keeps_its_environment(isolated, tmp_path):
    script = """if True:
        import os
        import ray.data
        from aios_ray.executors import ray_internals
        from aios_ray.executors.executor import Executor

        before = dict(os.environ)
        with Executor("ray") as executor:
            assert list(executor.run(abs, [-1], 1, "tokenize")) == [(0, 1)]
        assert dict(os.environ) == before, os.environ.items() ^ before.items()
        assert ray.data.DataContext.get_current().enable_progress_bars
        with Executor() as executor:
            executor.connect_to_ray()
            (node,) = ray.nodes()
            assert node["NodeManagerAddress"] == "127.0.0.1"
            assert ray_internals.free_resources_by_node().keys() == {node["NodeID"]}
            assert ray_internals.draining_nodes() == set()
            assert len(ray_internals.autoscaler_status().cluster_resource_state.node_states) == 1
            assert ray_internals.has_autoscaler_v2() in (True, False)
        assert dict(os.environ) == before, os.environ.items() ^ before.items()
    """
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
    done = subprocess.run(
        [sys.executable, "-c", script], env=env | {"HOME": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert not (tmp_path / ".ray/auth_token").exists()


def test_wrong_addresses_fail_at_once(lab):
    lab.write_files(files=1)
    lab.prepare(train_on="all")
    job = lab.job_file(executor="ray")
    nobody = f"127.0.0.1:{free_port()}"
    assert (
        f"No Ray cluster answers at {nobody}"
        in aios("prepare", job, env={"RAY_ADDRESS": nobody}, status=1).stderr
    )
    assert "HOST:PORT" in aios("prepare", job, env={"RAY_ADDRESS": f"ray://{nobody}"}, status=2).stderr
