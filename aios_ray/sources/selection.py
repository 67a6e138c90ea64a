"""Which files of a folder are the data: by their names, and by Hugging Face's conventions."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from aios_ray import console
from aios_ray.errors import AiosError, UsageError
from aios_ray.job.source import Source
from aios_ray.sources import names
from aios_ray.sources.file_formats import NAMED_FORMATS
from aios_ray.sources.trees.base import Tree

_SUFFIXES = ", ".join(f".{format.suffixes[0]}" for format in NAMED_FORMATS.values())
FORMATS_HINT = (
    f"Data files end with one of {_SUFFIXES} (text formats may be compressed); for other names, set `format`."
)

_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_SHARDED = re.compile(r"(?:^|/)data/([\w.]+)-\d{5}-of-\d{5}[^/]*$")
_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---[ \t]*\r?\n(.*?)\n---", re.DOTALL)


def data_keys(keys: Sequence[str], format: str | None = None) -> list[str]:
    """Return the keys of the data files: no companions, and no blocks whose raw files are there too.

    With a `format`, these are the files whose names imply it, else those whose names imply none, else all.
    """
    keys = [key for key in keys if not names.is_companion(key)]
    known = without_blocks_of_raw([key for key in keys if names.format_of(key)])
    if not format:
        return known
    named = [key for key in known if names.name_implies(key, format)]
    return named or [key for key in keys if not names.format_of(key)] or known


def without_blocks_of_raw(keys: Sequence[str]) -> list[str]:
    """Drop the blocks that have a `raw/` beside them, because they repeat its samples."""
    with_raw = {key[: match.start()] for key in keys for match in re.finditer("(?<![^/])raw/", key)}
    return [key for key in keys if names.blocks_folder(key) not in with_raw]


def report_selection(tree: Tree, keys: Sequence[str], chosen: Sequence[str], source: Source) -> None:
    """Tell the user which of `keys` are left unread, and whether test files are among the `chosen`."""
    report_skipped(tree, keys, chosen)
    if not source.split:
        _warn_of_test_files(tree, chosen)


def report_skipped(tree: Tree, keys: Sequence[str], chosen: Collection[str]) -> None:
    taken = set(chosen)
    skipped = [key for key in keys if not (key in taken or names.is_companion(key) or names.format_of(key))]
    _note_unread(tree, "no known format", skipped)
    _note_unread(tree, "the folder of a model or a Python environment", tree.skipped_folders)


def _note_unread(tree: Tree, reason: str, keys: Sequence[str]) -> None:
    if keys:
        more = f" and {len(keys) - 3:,} more" if len(keys) > 3 else ""
        console.note(f"Not read in {tree.uri}, as {reason}: {', '.join(keys[:3])}{more}.")


def has_split_metadata(tree: Tree) -> bool:
    """Tell whether Hugging Face's own files say which data files make up which split."""
    return bool(_saved_splits(tree) or _subsets(tree))


def select(tree: Tree, keys: Sequence[str], source: Source, is_hugging_face: bool = False) -> list[str]:
    """Return those of the data files `keys` that belong to the source's subset and split."""
    if subsets := _subsets(tree):
        subset = _one_of(tree, "subset", source.subset or _default_subset(subsets), subsets)
        if subset.get("data_files"):
            patterns = _one_of(tree, "split", source.split or "train", _split_patterns(subset))
            return [key for key in keys if any(names.matches(key, pattern) for pattern in patterns)]
        keys = [key for key in keys if names.matches(key, f"{subset.get('data_dir') or '**'}/**")]
    elif source.subset:
        keys = _one_of(tree, "subset", source.subset, _folders(tree, keys))
    if saved := _saved_splits(tree):
        state = tree.json(_one_of(tree, "split", source.split or "train", saved) + "state.json") or {}
        return _saved_files(tree, saved[source.split or "train"], state)
    is_hugging_face = is_hugging_face or bool(subsets)
    if not keys or not (source.split or is_hugging_face):
        return list(keys)
    chosen = of_split(tree, keys, source.split or "train")
    return _of_one_format(tree, chosen) if is_hugging_face else chosen


def of_split(tree: Tree, keys: Sequence[str], split: str) -> list[str]:
    """Return the files that are named as `split`, and note those that are named as no split."""
    splits = _named_splits(keys, split)
    chosen = _one_of(tree, "split", split, splits)
    named = {key for files in splits.values() for key in files}
    _note_unread(tree, "named as no split", [key for key in keys if key not in named])
    return chosen


def _warn_of_test_files(tree: Tree, keys: Sequence[str]) -> None:
    splits = _named_splits(keys, None)
    if "train" in splits and len(splits) > 1:
        other = next(files[0] for split, files in splits.items() if split != "train")
        console.warn(f"All files in {tree.uri} are read, {other} too. To leave it out, set `split: train`.")


def _one_of(tree: Tree, what: str, name: str | None, choices: dict[str, Any]) -> Any:
    """Return `choices[name]`, or raise an error that lists the choices for the setting `what`."""
    if name in choices:
        return choices[name]
    problem = f"has no {what} {name!r}" if name else f"has several {what}s"
    listed = ", ".join(list(choices)[:30]) + (", ..." if len(choices) > 30 else "")
    cure = f"Set `{what}` to one of: {listed}." if choices else f"Remove `{what}`."
    raise UsageError(f"{tree.uri} {problem}. {cure}")


def _subsets(tree: Tree) -> dict[str, dict[str, Any]]:
    """Return the `configs` in the front matter of the dataset card, by name."""
    match = _FRONT_MATTER.match(tree.read_metadata("README.md"))
    if not match or not re.search(rb"(?m)^configs:", match[1]):
        return {}
    from ruamel.yaml import YAML, YAMLError

    try:
        configs = YAML(typ="base", pure=True).load(match[1])["configs"]
        # Old cards list bare names, which say nothing about files.
        return {str(config["config_name"]): config for config in configs if isinstance(config, dict)}
    except (YAMLError, TypeError, KeyError, RecursionError):
        raise _broken_card(tree.url("README.md")) from None


def _folders(tree: Tree, keys: Sequence[str]) -> dict[str, list[str]]:
    """Return the files in each top-level folder, as they lay before blocks were made."""
    moved_to = "raw/" if names.block_key(0) in tree.keys else ""
    folders: dict[str, list[str]] = {}
    for key in keys:
        folder, slash, _ = key.removeprefix(moved_to).partition("/")
        if slash:
            folders.setdefault(folder, []).append(key)
    return folders


def _broken_card(name: str) -> AiosError:
    return AiosError(f"The `configs` in {name} cannot be read. Name the data files with a glob instead.")


def _default_subset(subsets: dict[str, dict[str, Any]]) -> str | None:
    marked = (name for name, config in subsets.items() if str(config.get("default")).lower() == "true")
    return (
        next(iter(subsets))
        if len(subsets) == 1
        else next(marked, "default" if "default" in subsets else None)
    )


def _split_patterns(subset: dict[str, Any]) -> dict[str, list[str]]:
    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    splits: dict[str, list[str]] = {}
    for entry in listed(subset["data_files"]):
        if isinstance(entry, str):
            entry = {"split": "train", "path": entry}
        if not isinstance(entry, dict) or not entry.keys() >= {"split", "path"}:
            raise _broken_card("README.md")
        for path in listed(entry["path"]):
            steps = f"{subset.get('data_dir') or ''}/{path}".split("/")
            splits.setdefault(str(entry["split"]), []).append(
                "/".join(s for s in steps if s not in ("", "."))
            )
    return splits


def _saved_splits(tree: Tree) -> dict[str, str]:
    """Return the prefix of each split of a `save_to_disk` folder."""
    if "dataset_dict.json" in tree.keys:
        states = (key for key in tree.keys if names.matches(key, "*/state.json"))
        return {key.partition("/")[0]: key.removesuffix("state.json") for key in states}
    state = tree.json("state.json") or {}
    return {"train": "", str(state.get("_split") or "train"): ""} if "_data_files" in state else {}


def _saved_files(tree: Tree, prefix: str, state: dict[str, Any]) -> list[str]:
    try:
        keys = [prefix + entry["filename"] for entry in state["_data_files"]]
    except (KeyError, TypeError):
        raise AiosError(f"{tree.url(prefix + 'state.json')} is damaged. Save the dataset again.") from None
    for key in sorted(set(keys).difference(tree.keys)):
        raise AiosError(f"{tree.url(key)} is missing from the saved dataset. Save or copy it again.")
    return keys


def _named_splits(keys: Sequence[str], asked: str | None) -> dict[str, list[str]]:
    """Group files by split as `datasets` does: by sharded names, else folders' names, else files' names."""
    splits: dict[str, list[str]] = {}
    for key in keys:
        if match := _SHARDED.search(key):
            splits.setdefault(match[1], []).append(key)
    if splits:
        return splits
    words = {**({asked: re.escape(asked)} if asked else {}), **_SPLIT_WORDS}
    for part in (0, 2):
        for split, word in words.items():
            named = re.compile(rf"(?<![^-._ /0-9])({word})(?![^-._ /0-9])", re.IGNORECASE).search
            if found := [key for key in keys if named(key.rpartition("/")[part])]:
                splits[split] = found
        if splits:
            return splits
    return {"train": list(keys)}


def _of_one_format(tree: Tree, keys: list[str]) -> list[str]:
    """Keep the files of the commonest format, because repositories often hold the same data in two."""
    counts = Counter(str(names.format_of(key)) for key in keys)
    best = max(sorted(counts), key=lambda format: (counts[format], format == "parquet", format == "jsonl"))
    if len(counts) > 1:
        console.note(f"{tree.uri} holds several formats; reading its {best} files. `format` chooses another.")
    return [key for key in keys if str(names.format_of(key)) == best]
