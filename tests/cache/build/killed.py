"""`python -m tests.cache.build.killed N ARG...` runs `aios ARG...`, which is killed at its Nth write."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

from aios_ray.cli.main import main
from aios_ray.storage import Directory
from aios_ray.storage.bucket import Bucket


def run_killed(moment, *arguments):
    """Whether it was killed. A command with fewer writes must succeed."""
    command = [sys.executable, "-m", __name__, str(moment), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode in (0, -signal.SIGKILL), done.stderr
    return done.returncode != 0


if __name__ == "__main__":
    moment, writes = int(sys.argv.pop(1)), itertools.count()

    def mortal(write):
        def method(*arguments):
            if next(writes) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
            return write(*arguments)

        return method

    # A directory's writes all end in a sync, so there the kill also leaves a file half made.
    os.fsync = mortal(os.fsync)
    for owner, name in [(Directory, "delete"), (Bucket, "put"), (Bucket, "create"), (Bucket, "delete")]:
        setattr(owner, name, mortal(getattr(owner, name)))
    main()
