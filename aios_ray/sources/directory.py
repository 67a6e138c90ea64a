"""A source that is a local directory: read through its blocks where it may have them, else in place."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from aios_ray import console
from aios_ray.errors import AiosError
from aios_ray.job.source import Source
from aios_ray.sources import names, selection
from aios_ray.sources.blocks import journal, making
from aios_ray.sources.blocks.info import INFO, JOURNAL, Info
from aios_ray.sources.blocks.scan import DirectoryScan, block_keys, is_hub_cache, is_writable
from aios_ray.sources.blocks.writer import BlockOptions
from aios_ray.sources.file_formats import FILE_FORMATS
from aios_ray.sources.files import File
from aios_ray.sources.trees.local import LocalTree
from aios_ray.storage import Directory
from aios_ray.tasks import TaskRunner


def directory_files(
    source: Source, auto_preprocess: bool, dry_run: bool, storage: str, runner: TaskRunner
) -> list[File]:
    root = _snapshot(Path(source.path))
    may_write = not dry_run and is_writable(root)

    def look() -> tuple[DirectoryScan, list[File] | None]:
        survey = DirectoryScan(LocalTree(root, storage))
        return survey, _as_it_is(survey, source, auto_preprocess, dry_run)

    if not may_write:
        return look()[1] or []
    if (files := journal.if_undisturbed(root, lambda: look()[1])) is not None:
        return files
    with journal.turn(Directory(root)) as check_turn:
        with making.failing_clearly():
            journal.settle(root)
        survey, files = look()
        if files is not None:
            return files
        if survey.info:
            console.note(f"Making the blocks of {root} anew, because {survey.outdated()}.")
        _remark(survey, list(survey.homes), source)
        with making.failing_clearly():
            info = making.make_in_place(survey, kept_layout(survey.info), runner, check_turn)
        console.note(making.summary(info, str(root)))
        return survey.tree.files(block_keys(info))


def raw_files(source: Source, storage: str) -> list[File]:
    """What blocks would be made of: the data files, or the blocks where those are all that is left."""
    survey = DirectoryScan(LocalTree(_snapshot(Path(source.path)), storage))
    keys = _chosen(survey, source)
    _remark(survey, keys, source)
    return survey.tree.files(block_keys(survey.info) if survey.info and not survey.has_raw else keys)


def kept_layout(info: Info | None) -> BlockOptions:
    return BlockOptions(info.samples_per_block, info.ascii_only) if info else BlockOptions()


def _as_it_is(
    survey: DirectoryScan, source: Source, auto_preprocess: bool, dry_run: bool
) -> list[File] | None:
    """The files to read, or None if blocks must be made first."""
    tree, info, everything = survey.tree, survey.info, list(survey.homes)
    if (tree.root / JOURNAL).exists() and all(names.blocks_folder(key) == "" for key in everything):
        raise AiosError(f"The blocks in {tree.uri} are incomplete. Run `aios preprocess-dataset` on it.")
    keys = _chosen(survey, source)
    # Blocks hold all the files, read as their names say, so that they serve every job.
    whole = keys == everything and all(names.agrees(key, source.format) for key in keys)
    outdated = survey.outdated() if whole else None
    if info and whole and not outdated:
        if survey.moves:
            console.warn(
                f"{tree.url(next(iter(survey.moves)))} is not read: only the blocks beside it are. "
                "`aios preprocess-dataset --overwrite` replaces them with blocks of the data files."
            )
        _remark(survey, keys, source)
        return tree.files(block_keys(info))
    has_tables = any(FILE_FORMATS[name].is_columnar for key in keys if (name := names.format_of(key)))
    if whole and auto_preprocess and (info or not has_tables):
        if reason := survey.must_stay():
            console.note(f"Reading {tree.uri} in place, because {reason}.")
        elif dry_run:
            console.note(f"{tree.uri} will be preprocessed into blocks, because {outdated}.")
            return [replace(file, awaits_blocks=True) for file in tree.files(keys, source.format)]
        else:
            return None
    if info and info.ascii_only:
        console.warn(f"{tree.uri} is read without its ASCII-only blocks, so no sample is dropped.")
    _remark(survey, keys, source)
    return tree.files(keys, source.format)


def _chosen(survey: DirectoryScan, source: Source) -> list[str]:
    tree, keys = survey.tree, list(survey.homes)
    if survey.info and not keys and source.split in (None, "train") and not source.subset:
        return keys
    if source.format:
        unnamed = [key for key in tree.keys if not names.format_of(key)]
        keys = selection.data_keys([*keys, *unnamed], source.format)
    is_hugging_face = is_hub_cache(tree.root) or "splits" in (tree.json(INFO) or {})
    return selection.select(tree, keys, source, is_hugging_face)


def _remark(survey: DirectoryScan, keys: list[str], source: Source) -> None:
    selection.remark(survey.tree, survey.tree.keys, keys, source)


def _snapshot(root: Path) -> Path:
    """For a repository's folder in the Hub's cache, the snapshot of `main`."""
    with suppress(OSError, ValueError):
        snapshot = root / "snapshots" / (root / "refs" / "main").read_text("ascii").strip()
        if snapshot.is_dir():
            return snapshot
    return root
