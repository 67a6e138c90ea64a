"""What `helm test` runs on the head: do Ray, a worker and the storage work together?"""

import socket
import uuid
from functools import partial

from aios_ray.errors import AiosError
from aios_ray.executors.executor import Executor
from aios_ray.storage import open_storage


def check_cluster(location: str) -> str:
    """Pass a file from here to a worker through the storage, and another back. Returns the worker's host."""
    storage, folder = open_storage(location), f"checks/{uuid.uuid4().hex}"
    try:
        if not storage.create(f"{folder}/question", b"1") or storage.create(f"{folder}/question", b"2"):
            raise AiosError(
                f"{location} does not honour put-if-absent, on which the cache rests. Upgrade its server."
            )
        with Executor("ray") as runner:
            list(runner.run(partial(_answer, location), [folder], 0, "tokenize"))
        if (host := storage.find(f"{folder}/answer")) is None:
            raise AiosError(
                f"The head and the workers do not see the same {location}. Use a bucket, or a claim that is "
                "ReadWriteMany."
            )
        return host.decode()
    finally:
        storage.delete([f"{folder}/question", f"{folder}/answer"])


def _answer(location: str, folder: str) -> None:
    storage = open_storage(location)
    if storage.find(f"{folder}/question"):
        storage.put(f"{folder}/answer", socket.gethostname().encode())
