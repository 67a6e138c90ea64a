"""The sentinel: a file that the driver has just written, so a worker can tell that both share one storage."""

from functools import lru_cache

from aios_ray.errors import AiosError
from aios_ray.storage import Storage, open_storage


@lru_cache(maxsize=8)
def open_shared_storage(location: str, sentinel: str) -> Storage:
    """Open the storage on a worker, and fail unless it holds the key `sentinel`."""
    storage = open_storage(location)
    if storage.head(sentinel) is None:
        raise AiosError(
            f"A worker does not see the storage {location} as this process does. Set `storage` to an "
            "object store, or to a directory that every node mounts at the same path."
        )
    return storage
