"""Which paths and which storage a cluster's nodes see, and whether this machine sees the same."""

import os
from dataclasses import dataclass
from pathlib import Path

from aios_ray.storage import is_uri


@dataclass(frozen=True)
class Site:
    """What the cluster's nodes see."""

    storage: str | None
    """The storage's location, or None if it is not known on this machine."""
    mounts: tuple[str, ...] = ()
    """The mount points of the cluster's volumes. Paths under them are the cluster's own."""
    endpoint: str | None = None
    """The URL of the S3 server, if it is not Amazon's."""

    def sees(self, location: str) -> bool:
        """Tell whether the nodes can read `location`: a URI, a mounted path, or a name on the Hub."""
        path = Path(location)
        return is_uri(location) or not path.is_absolute() or any(map(path.is_relative_to, self.mounts))

    def out_of_reach(self) -> str | None:
        """Return why this machine cannot use the cluster's storage, or None if it can."""
        if self.storage is None:
            return "the cluster's storage is not known here. Set `storage` or AIOS_STORAGE to its URI"
        if self.storage.startswith("s3://") and self.endpoint and not os.environ.get("AWS_ENDPOINT_URL"):
            return (
                f"the cluster's {self.storage} is on {self.endpoint}, not Amazon's. Set AWS_ENDPOINT_URL to "
                "that server as this machine reaches it, with its keys"
            )
        mount = next((mount for mount in self.mounts if Path(self.storage).is_relative_to(mount)), None)
        if mount and not Path(mount).is_dir():
            return (
                f"the cluster's storage is a volume at {mount}, which this machine does not have. Work in a "
                "pod that mounts it, or copy files onto it (`kubectl cp`) and name their paths there"
            )
        return None
