"""The connection to Ray: a given cluster, or an embedded one that is started only if it is needed."""

import logging
import os
import secrets
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Self

from aios_ray import console
from aios_ray.errors import AiosError, UsageError
from aios_ray.executors.process_cleanup import ProcessCleanup
from aios_ray.executors.signals import postponed_signals
from aios_ray.storage import is_uri
from aios_ray.tasks import Item, Result, run_directly

_PROCESS_SECONDS = 2.5
"""What starting plain processes costs, roughly."""
_LONG_SECONDS = 180.0
"""An embedded Ray takes several seconds to start, but survives a worker's death. Past this, that pays."""
_DIRECT_SECONDS = 1.0


class Executor:
    """A context manager that starts nothing by itself, and stops what it started."""

    def __init__(self, executor: Literal["auto", "ray", "direct"] = "auto") -> None:
        self._executor = executor
        self._address = os.environ.get("RAY_ADDRESS") or "local"
        self._connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        self._offspring: ProcessCleanup | None = None
        """Set while the connection is ours to end."""
        self.embedded = self._address == "local" and not self._connected

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        if not self._offspring:
            return
        import ray

        offspring, self._offspring, self._connected = self._offspring, None, False
        # An interrupted start, or a busy worker, leaves processes that Ray does not stop.
        with offspring.ended_after():
            ray.shutdown()

    def start(self) -> None:
        """Join the cluster, or start the embedded one."""
        if self._connected:
            return
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        if self.embedded:
            # Ray listens on every interface unless this is off before its import. The token stays in memory.
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
            os.environ.setdefault("RAY_AUTH_MODE", "token")
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
            console.note("Starting Ray on this machine.")
        else:
            _check_address(self._address)
        import ray

        self._offspring = ProcessCleanup()
        try:
            with postponed_signals(), self._offspring.marking():
                if self.embedded:
                    _start_embedded()
                else:
                    ray.init(address=self._address, logging_level=logging.WARNING)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise AiosError(
                f"Cannot start Ray on this machine: {reason}. Its logs are under /tmp/ray."
                if self.embedded
                else f"Cannot join the Ray cluster at {self._address}: {reason}. Check RAY_ADDRESS, "
                "RAY_AUTH_MODE and RAY_AUTH_TOKEN, and that it has the same versions of Ray and Python."
            ) from error
        self._connected = True

    def run_tasks(
        self, function: Callable[[Item], Result], items: Sequence[Item], seconds: float
    ) -> Iterator[tuple[int, Result]]:
        """See `RunTasks`."""
        processes = min(len(items), _cores())
        saved = seconds * (1 - 1 / max(processes, 1))
        if items and self._wants_ray(seconds, processes):
            self.start()
            from aios_ray.executors.ray_data import run_on_ray_data

            return run_on_ray_data(function, items, seconds)
        if self._executor == "auto" and saved > _PROCESS_SECONDS:
            from aios_ray.executors.pool import run_on_processes

            return run_on_processes(function, items, processes)
        return run_directly(function, items, seconds)

    def _wants_ray(self, seconds: float, processes: int) -> bool:
        if self._executor != "auto":
            return self._executor == "ray"
        if not self.embedded:
            return seconds > _DIRECT_SECONDS
        return processes > 1 and seconds / processes > (_DIRECT_SECONDS if self._connected else _LONG_SECONDS)


def _start_embedded() -> None:
    """Without the autoscaler, the log relay, or the server that asks cloud metadata addresses where it is.

    Tasks need none of them, and `ray.init` has no setting that leaves them out.
    """
    from unittest import mock

    import ray
    from ray._private.node import Node

    left_out = dict.fromkeys(("start_monitor", "start_log_monitor", "start_api_server"), mock.DEFAULT)
    with mock.patch.multiple(Node, **left_out):
        ray.init(
            address="local",
            include_dashboard=False,
            logging_level=logging.WARNING,
            _system_config={"enable_metrics_collection": False},
        )


def _cores() -> int:
    """Within a container's limit."""
    import loky

    return loky.cpu_count()


def _check_address(address: str) -> None:
    """Ray itself would try a wrong address for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if is_uri(address) or not port.isdecimal():
        raise UsageError(
            f"RAY_ADDRESS must be `auto` or the head's HOST:PORT (usually port 6379), not {address}. "
            "From outside a cluster, use `ray job submit`."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, OverflowError) as error:
        raise AiosError(
            f"No Ray cluster answers at {address} ({error}). "
            "Correct RAY_ADDRESS, or unset it to work on this machine."
        ) from error
