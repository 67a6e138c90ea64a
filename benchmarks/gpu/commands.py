"""Running Python commands with a time limit, and with what they print in one log."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.measure import ROOT
from tests.support.servers import kill_tree

_POLL_SECONDS = 0.05
_QUOTED_LINES = 15


class CommandFailed(Exception):
    """Its message ends with the last lines of the command's standard error."""


@dataclass(frozen=True)
class Commands:
    log: Path
    timeout_seconds: float

    def python(
        self,
        *arguments: object,
        env: Mapping[str, str] | None = None,
        until: Callable[[], bool] = lambda: False,
    ) -> str:
        """Run this interpreter to its end, or kill it as soon as `until` holds. Return its output."""
        command = [sys.executable, *map(str, arguments)]
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+", errors="replace") as errors:
            started, problem = time.perf_counter(), None
            process = subprocess.Popen(
                command, stdout=output, stderr=errors, cwd=ROOT, env={**os.environ, **(env or {})}
            )
            try:
                while True:
                    has_ended = process.poll() is not None
                    if until() or has_ended:
                        break
                    if time.perf_counter() - started > self.timeout_seconds:
                        problem = f"took over {self.timeout_seconds:g} s (--timeout)"
                        break
                    time.sleep(_POLL_SECONDS)
                seconds = time.perf_counter() - started
                if process.returncode:
                    problem = f"exited with {process.returncode}"
            finally:
                _kill_and_wait(process)
            output.seek(0), errors.seek(0)
            printed, complaints = output.read(), errors.read()
        line = subprocess.list2cmdline(command[1:])
        with self.log.open("a") as log:
            log.write(f"$ python {line}  # {seconds:.1f} s\n{complaints}\n")
        if problem:
            raise CommandFailed(
                "\n".join([f"`{line}` {problem}:", *complaints.splitlines()[-_QUOTED_LINES:]])
            )
        return printed


def _kill_and_wait(process: subprocess.Popen[bytes]) -> None:
    """Kill a process and its descendants, and wait until they are gone and their GPU memory is free."""
    if process.poll() is not None:
        return
    descendants = psutil.Process(process.pid).children(recursive=True)
    kill_tree(process.pid)
    process.wait()
    psutil.wait_procs(descendants, timeout=10)
