"""Making blocks: beside the raw files, or somewhere else."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from aios_ray import console
from aios_ray.errors import AiosError, UsageError
from aios_ray.sources import names
from aios_ray.sources.blocks import journal
from aios_ray.sources.blocks.info import FORMAT, INFO, JOURNAL, WORK, Info
from aios_ray.sources.blocks.scan import DirectoryScan
from aios_ray.sources.blocks.writer import BlockOptions, Input, write_blocks
from aios_ray.sources.trees.base import Tree
from aios_ray.sources.trees.local import LocalTree
from aios_ray.storage import open_storage
from aios_ray.tasks import TaskRunner


@contextmanager
def failing_clearly() -> Iterator[None]:
    """In AI-OS's words, which its users' scripts look for."""
    start = "Dataset validation failed: Failed to preprocess dataset:"
    try:
        yield
    except UsageError:
        raise
    except AiosError as error:
        raise AiosError(f"{start} {error}") from error
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise AiosError(
            f"{start} {error.strerror}{where}. No file was lost. Blocks need about as much space as the "
            "uncompressed data; make room or correct this, or use --no-auto-preprocess."
        ) from error


def make_in_place(
    survey: DirectoryScan, layout: BlockOptions, runner: TaskRunner, check_turn: Callable[[], None]
) -> Info:
    raw = Input(survey.tree.uri, list(survey.homes.values()), survey.files)
    info = make_in_directory(raw, survey.tree, layout, runner, check_turn, survey.moves)
    if moved := sum(key != home for key, home in survey.homes.items()):
        console.note(f"Moved {console.count(moved, 'file')} to {survey.tree.url('raw')}.")
    return info


def make_in_directory(
    raw: Input,
    target: LocalTree,
    layout: BlockOptions,
    runner: TaskRunner,
    check_turn: Callable[[], None],
    moves: dict[str, str],
) -> Info:
    with journal.changing(target.root) as change:
        info = write_blocks(raw, layout, change.folder, target.uri, runner)
        new = {names.block_key(number): identity for number, identity in enumerate(info.block_identities)}
        old = [key for key in _own_blocks(target) if key not in moves]
        # Blocks that stay the same are left alone, so that a job which is reading them goes on.
        same = {
            key for key, file in zip(old, target.files(old), strict=True) if new.get(key) == file.identity
        }
        if INFO in target.keys:
            change.remove(INFO)
        change.move(target, moves)
        for key in old:
            if key not in same:
                change.remove(key)
        for number, key in enumerate(new):
            if key not in same:
                change.add(change.folder / str(number), key)
        open_storage(change.folder).put(INFO, info.encode())
        change.add(change.folder / INFO, INFO)
        check_turn()
        change.commit()
    return info


def make_in_bucket(
    raw: Input, target: Tree, layout: BlockOptions, runner: TaskRunner, check_turn: Callable[[], None]
) -> Info:
    """An object store cannot rename, so blocks go up as they are made, while the journal marks them."""
    storage = open_storage(target.uri)

    def upload(number: int, path: Path) -> None:
        check_turn()
        if number == 0:
            storage.put(JOURNAL, json.dumps({"format": FORMAT}).encode())
            storage.delete([INFO])
        storage.put(names.block_key(number), path)
        path.unlink()

    with tempfile.TemporaryDirectory(prefix="aios-blocks-") as folder:
        info = write_blocks(raw, layout, Path(folder), target.uri, runner, upload)
    storage.delete(key for key in _own_blocks(target) if (names.block_number(key) or 0) >= info.total_blocks)
    storage.put(INFO, info.encode())
    storage.delete_folder(WORK)
    return info


def summary(info: Info, location: str) -> str:
    last = info.total_samples - (info.total_blocks - 1) * info.samples_per_block
    uneven = f", the last of {last:,}" if info.total_blocks > 1 and last < info.samples_per_block else ""
    samples, blocks = console.count(info.total_samples, "sample"), console.count(info.total_blocks, "block")
    return f"{location} has {samples} in {blocks}{uneven}."


def _own_blocks(tree: Tree) -> list[str]:
    return [key for key in tree.keys if names.blocks_folder(key) == ""]
