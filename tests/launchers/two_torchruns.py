"""A torchrun on each of two machines that share a disk. The first knows itself by a loopback address."""

import sys
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.launchers.cable import NEAR, far_machine
from tests.launchers.training_jobs import SlowJob
from tests.support import servers

TORCHRUN = [Path(sys.executable).with_name("torchrun"), "--nnodes=2", "--max-restarts=1"]


def main(folder):
    job, env = SlowJob(folder, str(folder / "storage")), {"OMP_NUM_THREADS": "1"}
    near = [*TORCHRUN, "--node-rank=0", "--master-addr=127.0.1.1"]
    far = [*TORCHRUN, "--node-rank=1", f"--master-addr={NEAR}", "-m", "aios_ray", "train", job.path]
    with ExitStack() as stack:
        enter = far_machine(stack, folder)
        second = stack.enter_context(servers.running([*enter, *far], folder / "far.log", env))
        first = stack.enter_context(job.training("--restart", launcher=near, env=env))
        job.wait_for_checkpoint(first, 1)
        (worker,) = psutil.Process(second.pid).children()
        worker.kill()
        job.brake.unlink()
        assert (first.wait(200), second.wait(60)) == (0, 0), (folder / "far.log").read_text()
    assert [(attempt.workers, attempt.resumed_from >= 4) for attempt in job.attempts()] == [
        (2, False),
        (2, True),
    ]
    job.assert_learned_as_if_undisturbed()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
