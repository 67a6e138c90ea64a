"""Two Ray nodes with their own addresses and disks, joined by one cable and by nothing else.

This runs in a new network namespace, which becomes the near node: the head, a worker, MinIO and the driver.
"""

import os
import secrets
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from aios_ray.storage import open_storage
from tests.launchers.cable import FAR, NEAR, far_machine, run
from tests.launchers.training_jobs import SlowJob
from tests.support import servers
from tests.training.reference import curve


def ray_node(stack, log, enter, address, *arguments):
    start = [Path(sys.executable).with_name("ray"), "start", "--block", f"--node-ip-address={address}"]
    start += ["--num-cpus=1", "--object-store-memory=200000000", "--include-log-monitor=false", *arguments]
    node = stack.enter_context(servers.running([*enter, *start], log))
    servers.wait_until(lambda: b"Ray runtime started" in log.read_bytes() or node.poll(), log.name)
    assert node.poll() is None, log.read_text()
    return node


def main(folder):
    with ExitStack() as stack:
        temp = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True))
        enter = far_machine(stack, folder, folder, temp)
        os.environ.update(
            stack.enter_context(servers.minio(folder, NEAR)).env,
            AIOS_SCRATCH=str(folder / "scratch"),
            HF_MODULES_CACHE=str(folder / "modules"),
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(16),
            RAY_health_check_period_ms="1000",
            RAY_health_check_timeout_ms="4000",
        )
        job, model = SlowJob(folder, "s3://aios-tests/storage"), open_storage("s3://aios-tests/model")
        for file in job.model.iterdir():
            model.put(file.name, file)
        head = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={temp}"]
        ray_node(stack, folder / "near.log", [], NEAR, *head)
        far = ray_node(stack, folder / "far.log", enter, FAR, f"--address={NEAR}:6379")

        with job.training(f"model.name_or_path={model.uri}", env={"RAY_ADDRESS": f"{NEAR}:6379"}) as driver:
            job.wait_for_checkpoint(driver, 1)
            run(*enter, "test", "!", "-e", job.model)
            # The cable goes first, so that nobody hears the node die.
            run(*enter, "ip", "link", "set", "far", "down")
            servers.kill_tree(far.pid)
            job.brake.unlink()
            assert driver.wait(600) == 0
        first, *_, last = job.attempts()
        assert (first.workers, last.workers) == (2, 1)
        assert last.resumed_from >= 4
        assert curve(job.run, "workers")[0] == 2
        job.assert_learned_as_if_undisturbed()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
