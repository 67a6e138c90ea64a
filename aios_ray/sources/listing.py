"""From a source to its pieces."""

import glob
from pathlib import Path

from aios_ray.errors import AiosError
from aios_ray.job.source import Source
from aios_ray.sources import names
from aios_ray.sources.files import local_file
from aios_ray.sources.memory import remembering
from aios_ray.sources.pieces import Piece, cut
from aios_ray.tasks import RunTasks, run_directly


def list_pieces(
    source: Source,
    *,
    auto_preprocess: bool = False,
    dry_run: bool = False,
    storage: str = "",
    run_tasks: RunTasks = run_directly,
) -> list[Piece]:
    pattern = f"{source.path}/**" if Path(source.path).is_dir() else source.path
    paths = sorted(glob.glob(pattern, recursive=True), key=names.order)  # noqa: PTH207
    with remembering() as recall:
        files = [
            local_file(Path(path), format, names.compression_of(path), recall)
            for path in paths
            if (format := source.format or names.format_of(path))
        ]
    if not files:
        raise AiosError(f"No data files match {source.path}. Correct the path.")
    return cut(files)
