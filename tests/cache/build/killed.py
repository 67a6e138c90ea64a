"""`python -m tests.cache.build.killed N ARG...` runs `aios ARG...`, which is killed at its Nth write."""

import itertools
import os
import signal
import subprocess
import sys

from aios_ray.cli.main import main
from aios_ray.storage import Directory
from aios_ray.storage.bucket import Bucket
from tests.support import ROOT


def run_killed(fatal_write, *arguments):
    """Run the command, and tell whether it was killed. A command with fewer writes must succeed."""
    command = [sys.executable, "-m", __name__, str(fatal_write), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode in (0, -signal.SIGKILL), done.stderr
    return done.returncode != 0


if __name__ == "__main__":
    fatal_write, writes = int(sys.argv.pop(1)), itertools.count()

    def killing(write):
        def method(*arguments):
            if next(writes) == fatal_write:
                os.kill(os.getpid(), signal.SIGKILL)
            return write(*arguments)

        return method

    # A directory's writes all end in a sync, so there the kill also leaves a file half made.
    os.fsync = killing(os.fsync)
    for owner, name in [(Directory, "delete"), (Bucket, "put"), (Bucket, "create"), (Bucket, "delete")]:
        setattr(owner, name, killing(getattr(owner, name)))
    main()
