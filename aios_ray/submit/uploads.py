"""Putting a job's local files where the cluster can read them: in the storage, named by their content."""

import hashlib
import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aios_ray import console, pretrained
from aios_ray.errors import AiosError, UsageError
from aios_ray.job import Job, Source
from aios_ray.job.data import TEMPLATE_SUFFIXES
from aios_ray.runs.base_model import DESCRIPTIONS, PICKLES, SAFETENSORS
from aios_ray.sources import list_pieces, names
from aios_ray.sources.blocks.info import read_info
from aios_ray.sources.directory import raw_files
from aios_ray.sources.files import File, local_file
from aios_ray.sources.metadata_cache import open_metadata_cache
from aios_ray.sources.trees.local import LocalTree
from aios_ray.storage import Storage, open_storage
from aios_ray.submit.site import Site
from aios_ray.tokenization.templates.registry import resolve_template
from aios_ray.tokenization.tokenizer.spec import TOKENIZER_FILES

_FORMAT_SUFFIXES = {"text": "txt"}
_PARALLEL_FILES = 8


@dataclass(frozen=True)
class Upload:
    """The local files of one source, model, tokenizer or template, which go to one folder."""

    origin: str
    files: dict[str, File]
    """The files, by their keys in the upload's folder."""

    @property
    def folder(self) -> str:
        described = json.dumps([[key, file.identity] for key, file in self.files.items()])
        return f"uploads/{hashlib.sha256(described.encode()).hexdigest()[:32]}"

    def __str__(self) -> str:
        size = console.size(sum(file.size for file in self.files.values()))
        return f"{self.origin} ({console.count(len(self.files), 'file')}, {size})"


def relocate(job: Job, site: Site, may_upload: bool = True) -> tuple[dict[str, Any], list[Upload]]:
    """Return the job's settings as the cluster needs them, and the uploads for that. Writes nothing."""
    settings = job.model_dump(mode="json", exclude_unset=True, exclude={"cluster", "storage"})
    uploads: dict[str, Upload] = {}
    _refuse_credentials(site.storage or "")

    def is_local(location: str) -> bool:
        _refuse_credentials(location)
        local = may_upload and not site.sees(location)
        if local and (reason := site.out_of_reach()):
            raise UsageError(f"{location} must be uploaded, but {reason}.")
        return local

    def moved(upload: Upload) -> str:
        uploads[upload.folder] = upload
        return f"{site.storage}/{upload.folder}"

    trusted = bool(job.model and job.model.trust_remote_code)
    for section in ("model", "tokenizer"):
        if (name := settings.get(section, {}).get("name_or_path")) and is_local(name):
            settings[section]["name_or_path"] = moved(_pretrained(name, section == "model", trusted))
    template = job.tokenizer.chat_template
    if not template.lower().endswith(TEMPLATE_SUFFIXES):
        resolve_template(template, "")
    elif is_local(template):
        resolve_template(template, "")
        upload = Upload(template, _identified({"template.jinja": Path(template)}))
        settings["tokenizer"]["chat_template"] = f"{moved(upload)}/template.jinja"
    for source, entry in zip(job.data.sources, settings["data"].get("sources", []), strict=True):
        if is_local(source.path):
            files = _source_files(source, job.storage)
            upload = Upload(source.path, {_key(number, file): file for number, file in enumerate(files)})
            # A glob is read in place on any storage. These three settings have done their work here.
            entry["path"] = f"{moved(upload)}/**"
            for applied in ("split", "subset", "format"):
                entry.pop(applied, None)
    return settings | ({"storage": site.storage} if site.storage else {}), list(uploads.values())


def send(upload: Upload, location: str) -> None:
    """Upload the files that are not there yet."""
    storage, folder = open_storage(location), upload.folder
    there = {entry.key: entry.size for entry in storage.entries(folder)}
    files = {f"{folder}/{key}": file for key, file in upload.files.items()}
    missing = {key: file for key, file in files.items() if there.get(key) != file.size}
    if not missing:
        console.note(f"{upload} is in the storage already.")
        return
    pool = ThreadPoolExecutor(_PARALLEL_FILES)
    try:
        total = sum(file.size for file in missing.values())
        with console.progress(f"Uploading {upload.origin}", total, "byte") as progress:
            for done in as_completed([pool.submit(_put, storage, *item) for item in missing.items()]):
                progress.advance(done.result())
    finally:
        pool.shutdown(cancel_futures=True)


def _refuse_credentials(location: str) -> None:
    if re.match(r"\w+://[^/]*@", location):
        raise UsageError("A URI in the job holds credentials, which would enter a manifest. Remove them.")


def _put(storage: Storage, key: str, file: File) -> int:
    file.read(0, 0)  # Any read fails once the file has changed.
    storage.put(key, Path(file.name))
    try:
        file.read(0, 0)
    except AiosError:
        storage.delete([key])
        raise
    return file.size


def _source_files(source: Source, storage: str) -> Sequence[File]:
    """Return a source's files in row order: raw ones in place of blocks, which a colleague may lack."""
    if Path(source.path).is_dir():
        info = read_info(LocalTree(Path(source.path), storage))
        if info and info.format_version and not info.ascii_only:
            return [file for file in raw_files(source, storage) if file.size]
    pieces = list_pieces(source, dry_run=True, storage=storage)
    return [part.file for piece in pieces for part in piece.parts if not part.continues]


def _key(number: int, file: File) -> str:
    """Return an uploaded file's name, which keeps its place in the order, its stem and its format."""
    if file.format == "block":
        return names.block_key(number)
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", Path(file.name).name.partition(".")[0])[:80]
    suffixes = [_FORMAT_SUFFIXES.get(file.format, file.format), *filter(None, [file.compression])]
    return ".".join([f"{number:08}-{stem}", *suffixes])


def _pretrained(name: str, with_weights: bool, with_code: bool) -> Upload:
    """Choose only the files that loading reads: model folders hold optimizer states and secrets too."""
    folder = pretrained.fetch(name, "main", ()).folder
    patterns = [*TOKENIZER_FILES, "config.json", *["*.py"] * with_code]
    if with_weights:
        weights = SAFETENSORS if any(folder.glob(SAFETENSORS[0])) else PICKLES
        if not (folder / "config.json").is_file() or not any(folder.glob(weights[0])):
            raise UsageError(
                f"{name} lacks config.json or weights, so it is not a whole Hugging Face model. "
                "Correct model.name_or_path."
            )
        patterns += [*DESCRIPTIONS, *weights]
    paths = sorted([*folder.glob("*"), *folder.glob("additional_chat_templates/*")])
    found = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    chosen = {key: path for key, path in found.items() if pretrained.matches(key, patterns)}
    if not chosen:
        raise UsageError(f"{name} holds no tokenizer files. Correct tokenizer.name_or_path.")
    return Upload(name, _identified(chosen))


def _identified(paths: dict[str, Path]) -> dict[str, File]:
    with open_metadata_cache() as recall:
        return {key: local_file(str(path), "text", None, recall) for key, path in paths.items()}
