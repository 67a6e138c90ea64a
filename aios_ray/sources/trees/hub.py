"""The files of a dataset on the Hugging Face Hub, at one commit. Nothing is downloaded whole."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import httpx2
from huggingface_hub import HfApi, RepoFile, constants, errors, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from aios_ray import console
from aios_ray.errors import AiosError, UsageError
from aios_ray.sources import names
from aios_ray.sources.files import File
from aios_ray.sources.metadata_cache import MetadataCache, open_metadata_cache
from aios_ray.sources.trees.base import Tree

_ADDRESS = re.compile(
    r"hf://(?:datasets/)?(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(?P<inside>.*))?"
)
_LOG_IN = "set HF_TOKEN or run `hf auth login` (on a cluster, for the workers too)"
_TIMEOUT_SECONDS = 30


class HubUnreachable(AiosError):
    """The Hub gave no answer that says anything about the dataset."""


class HubAddress(NamedTuple):
    repo: str
    revision: str
    inside: str
    """A file, a folder or a glob in the repository."""


def parse_address(path: str, revision: str | None) -> HubAddress:
    match = _ADDRESS.fullmatch(path)
    if not match:
        raise UsageError(
            f"{path} is not a dataset's address. Write hf://OWNER/NAME or hf://OWNER/NAME/FILES."
        )
    in_path = unquote(match["revision"] or "")
    if in_path and revision and in_path != revision:
        raise UsageError(f"{path} names one revision and `revision` another, {revision!r}. Keep one.")
    return HubAddress(match["repo"], in_path or revision or "main", (match["inside"] or "").strip("/"))


@dataclass(frozen=True)
class HubFile(File):
    repo: str
    commit: str
    key: str

    def read(self, start: int, end: int) -> bytes:
        with _translating_errors(self.repo, self.commit):
            url = hf_hub_url(self.repo, self.key, repo_type="dataset", revision=self.commit)
            response = _get(url, {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"})
        data = response.content if response.status_code == 206 else response.content[start:end]
        if len(data) != end - start:
            raise AiosError(
                f"The Hub sent {self.name} with another size than it listed. Run the command again."
            )
        return data


class HubTree(Tree):
    """A dataset at one commit. Its listing is cached, so a later call only resolves the revision."""

    def __init__(self, repo: str, revision: str) -> None:
        self.uri = f"hf://datasets/{repo}"
        self._repo = repo
        self._api = f"{constants.ENDPOINT}/api/datasets/{repo}"
        with open_metadata_cache() as cache:
            self.commit = self._resolve(revision, cache)
            listing = cache.get_or_compute(f"tree {self._api} {revision}", self.commit, self._list)
            # Only now, so that a revision is never cached at a commit whose files are not.
            cache.put(f"revision {self._api} {revision}", "", self.commit)
        self._blobs: dict[str, tuple[int, str]] = json.loads(listing)
        self.keys = sorted(self._blobs, key=names.order)

    def url(self, key: str) -> str:
        return f"{self.uri}/{key}"

    def file(self, key: str, format: str, cache: MetadataCache) -> File:
        size, blob = self._blobs[key]
        return HubFile(
            self.url(key), size, blob, format, names.compression_of(key), self._repo, self.commit, key
        )

    def read_metadata(self, key: str) -> bytes:
        if key not in self._blobs:
            return b""
        fetch = super().read_metadata
        with open_metadata_cache() as cache:
            return bytes.fromhex(
                cache.get_or_compute(f"notes {self._blobs[key][1]}", "", lambda: fetch(key).hex())
            )

    def _resolve(self, revision: str, cache: MetadataCache) -> str:
        """Return the commit of `revision`, or the one last seen if the Hub cannot be reached."""
        last = cache.get(f"revision {self._api} {revision}", "")
        if last == revision:
            return revision
        try:
            with _translating_errors(self._repo, revision):
                # Not `HfApi.dataset_info`, which does not wait out a rate limit.
                url = f"{self._api}/revision/{quote(revision, safe='')}"
                return str(_get(url, retry_on_exceptions=()).json()["sha"])
        except HubUnreachable:
            if last is None:
                raise
            console.warn(
                f"The Hub cannot be asked, so {self.uri} is read as last seen, at commit {last[:12]}."
            )
            return last

    def _list(self) -> str:
        """Return, as JSON, the size and the blob hash of every file at the commit."""
        with _translating_errors(self._repo, self.commit):
            entries = HfApi().list_repo_tree(
                self._repo, repo_type="dataset", revision=self.commit, recursive=True
            )
            files = [entry for entry in entries if isinstance(entry, RepoFile)]
        return json.dumps({f.path: (f.size, f.lfs.sha256 if f.lfs else f.blob_id) for f in files})


def _get(url: str, headers: dict[str, str] | None = None, **options: Any) -> httpx2.Response:
    """Make a GET request through the Hub's client, which waits out rate limits and retries server errors."""
    response = http_backoff(
        "GET", url, headers=build_hf_headers(headers=headers), timeout=_TIMEOUT_SECONDS, **options
    )
    hf_raise_for_status(response)
    return response


@contextmanager
def _translating_errors(repo: str, revision: str) -> Iterator[None]:
    """Translate the errors of the Hub's client. None is chained, as their messages quote signed URLs."""
    try:
        yield
    except errors.GatedRepoError:
        raise AiosError(f"hf://{repo} is gated. Accept its terms on its Hub page, then {_LOG_IN}.") from None
    except errors.RevisionNotFoundError:
        raise AiosError(f"hf://{repo} has no revision {revision!r}. Correct `revision`.") from None
    except errors.RepositoryNotFoundError:
        raise AiosError(
            f"The dataset hf://{repo} was not found on the Hub. Correct the name; if private, {_LOG_IN}."
        ) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403):
            raise AiosError(
                f"The Hub refused the token for hf://{repo} ({status}). Renew it: {_LOG_IN}."
            ) from None
        if status == 429:
            raise HubUnreachable(
                f"The Hub's rate limit holds back hf://{repo}. Wait, or {_LOG_IN}."
            ) from None
        failure = HubUnreachable if status >= 500 else AiosError
        raise failure(f"The Hub answered {status} for hf://{repo}. Check the name, or try later.") from None
    except errors.OfflineModeIsEnabled:
        raise HubUnreachable(
            f"hf://{repo} has to be read from the Hub, but HF_HUB_OFFLINE is set. Unset it."
        ) from None
    except (httpx2.TransportError, ValueError, KeyError) as error:
        raise HubUnreachable(
            f"The Hub did not serve hf://{repo} ({type(error).__name__}). Check the network and HF_ENDPOINT."
        ) from None
