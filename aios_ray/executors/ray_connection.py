"""Connecting to Ray: to the cluster that `RAY_ADDRESS` names, or to an embedded one on this machine."""

import logging
import os
import secrets
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from aios_ray import console
from aios_ray.errors import AiosError, UsageError
from aios_ray.executors import ray_internals
from aios_ray.executors.environment import changes_undone, environment
from aios_ray.executors.process_cleanup import ProcessCleanup
from aios_ray.executors.signals import postponed_signals
from aios_ray.storage import is_uri
from aios_ray.tasks import FEWER_PAGE_FAULTS

_EMBEDDED = "local"


def cluster_is_given() -> bool:
    """Tell whether `RAY_ADDRESS` names a cluster, or the calling program has connected to one."""
    return _address() != _EMBEDDED or _is_initialized()


@contextmanager
def connected() -> Iterator[None]:
    """Be connected to Ray, and afterwards leave no process and no environment variable of it.

    A connection that the calling program has made is used as it is, and stays open.
    """
    if _is_initialized():
        yield
        return
    address = _address()
    defaults = {"RAY_USAGE_STATS_ENABLED": "0"}
    if address == _EMBEDDED:
        console.note("Starting Ray on this machine.")
        # Given no token, Ray would write one into the home folder.
        defaults |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), **FEWER_PAGE_FAULTS}
    else:
        _check_address(address)
    with ExitStack() as stack:
        stack.enter_context(environment({n: v for n, v in defaults.items() if n not in os.environ}))
        cleanup = ProcessCleanup()
        with changes_undone(by=stack):
            import ray

            stack.enter_context(ray_internals.token_from_environment())
            # Before the start, because one that is interrupted leaves processes too.
            stack.callback(cleanup.shut_down_and_kill, ray.shutdown)
            with _explained(address), postponed_signals(), cleanup.marking():
                _init(address)
        yield


def _init(address: str) -> None:
    import ray

    with ray_internals.without_sigterm_handler():
        if address != _EMBEDDED:
            ray.init(address=address, logging_level=logging.WARNING)
            return
        with ray_internals.lean_node_on_loopback() as options:
            ray.init(address=address, include_dashboard=False, logging_level=logging.WARNING, **options)


@contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise AiosError(
            f"Cannot start Ray on this machine: {reason}. Its logs are under /tmp/ray."
            if address == _EMBEDDED
            else f"Cannot join the Ray cluster at {address}: {reason}. Check RAY_ADDRESS, "
            "RAY_AUTH_MODE and RAY_AUTH_TOKEN, and that it has the same versions of Ray and Python."
        ) from error


def _address() -> str:
    return os.environ.get("RAY_ADDRESS") or _EMBEDDED


def _is_initialized() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _check_address(address: str) -> None:
    """Refuse an address where nothing answers, which Ray itself would try for minutes."""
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
