"""The cache's random walk of edits, kills, damage, store faults, `rm` and `gc`, at length and on MinIO.

Usage: scripts/isolate python -m benchmarks.faults [FAULTS [SEED]]

It goes on until there have been FAULTS (default 200) store faults, and a quarter as many kills and damaged
files each. It fails at the first row that differs from a clean build's.
"""

import os
import sys
import tempfile
from pathlib import Path

from aios_ray import console
from tests.cache.chaos import Chaos
from tests.support import servers
from tests.support.lab import Lab
from tests.support.proxy import proxied


def main(faults: int = 200, seed: int = 0) -> None:
    with tempfile.TemporaryDirectory() as name, servers.minio(Path(name)) as minio, proxied(minio) as proxy:
        os.environ.update(minio.env, AWS_ENDPOINT_URL=proxy.url, AIOS_SCRATCH=f"{name}/scratch")
        chaos = Chaos(Lab(Path(name, "lab"), f"s3://{minio.bucket}/cache"), seed, proxy)

        def is_enough() -> bool:
            store, kills = proxy.injected.total(), chaos.faults["SIGKILL"]
            return store >= faults and min(kills, chaos.faults.total() - store - kills) >= faults / 4

        with Path(name, "notes").open("w") as notes:
            console.use_stream(notes)
            while not is_enough():
                chaos.step()
            chaos.finish()
    print(f"{chaos.faults.total()} faults: {dict(chaos.faults.most_common())}")
    print(f"{chaos.comparisons} datasets compared with a clean build; none differed")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
