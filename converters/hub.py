"""Requests to the Hugging Face Hub. Downloads go into the hub library's own cache.

That library finds the user's token, and honours HF_HUB_OFFLINE.
"""

import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, tqdm

from jaxinfer.config.hub_ids import HubId
from jaxinfer.config.values import format_bytes
from jaxinfer.converters.hub_pins import pinned
from jaxinfer.converters.watching import note_downloads, trust
from jaxinfer.errors import OutOfReach
from jaxinfer.platform.console import progress
from jaxinfer.platform.storage import write_whole

log = logging.getLogger(__name__)

T = TypeVar("T")
Files = Mapping[PurePosixPath, int]  # with the size of each

_WAITS = 0.5, 2, 6  # seconds before each further try
_PASSING_STATUSES = 408, 429, 500, 502, 503, 504
_BROKEN_OFF = "ReadError", "RemoteProtocolError"  # in whichever HTTP client it uses
_AT_ONCE = 8  # files
_WORTH_A_LINE = 2**25  # bytes of a download, in the log


@dataclass
class _Known:
    is_latest: bool = False  # whatever is pinned
    commits: dict[tuple[str, str], str] = field(default_factory=dict)
    files: dict[Path, Files] = field(default_factory=dict)  # by snapshot


_known = ContextVar[_Known | None]("known", default=None)


@contextmanager
def one_revision(*, latest: bool = False) -> Iterator[None]:
    """Within it, a branch stays at the commit where it was first found."""
    token = _known.set(_known.get() or _Known(latest))
    try:
        yield
    finally:
        _known.reset(token)


def snapshot_of(name: str) -> Path:
    """Where its repository's files are, once they are downloaded."""
    return _ask(name, lambda repository, revision: home_of(repository) / "snapshots" / revision)


def published_files(name: str) -> Files:
    """All of its repository."""

    def request(repository: str, revision: str) -> Files:
        tree = huggingface_hub.list_repo_tree(repository, revision=revision, recursive=True)
        return {PurePosixPath(f.path): f.size for f in tree if hasattr(f, "size")}

    known, snapshot = (_known.get() or _Known()).files, snapshot_of(name)
    if snapshot not in known:
        known[snapshot] = _ask(name, request)
    return known[snapshot]


def list_files(name: str) -> Files:
    """The same or, if the hub cannot say, those that have been downloaded."""
    try:
        return published_files(name)
    except OutOfReach:
        if not (here := [p for p in snapshot_of(name).rglob("*") if p.is_file()]):
            raise
    snapshot = snapshot_of(name)
    files = {PurePosixPath(path.relative_to(snapshot)): path.stat().st_size for path in here}
    return (_known.get() or _Known()).files.setdefault(snapshot, files)


@one_revision()
def download(name: str, files: Files) -> None:
    """Those of its repository that are not here yet."""
    snapshot = snapshot_of(name)
    note_downloads([snapshot / path for path in files])
    if not (absent := {p: size for p, size in files.items() if not (snapshot / p).exists()}):
        return
    doing = f"Downloading {format_bytes(total := sum(absent.values()))} of {name}"
    log.log(logging.INFO if total >= _WORTH_A_LINE else logging.DEBUG, "%s", doing)
    pool, is_over = ThreadPoolExecutor(_AT_ONCE, "download"), False

    def count(size: int) -> None:
        if is_over:
            raise CancelledError  # another has failed, and the process would wait for this one
        advance(size)

    with progress(doing, total) as advance:
        try:
            tasks = [pool.submit(copy_context().run, _download_one, name, count, p) for p in absent]
            for task in as_completed(tasks):
                task.result()
        finally:
            is_over = True
            pool.shutdown(wait=False, cancel_futures=True)


def _download_one(name: str, advance: Callable[[int], None], path: PurePosixPath) -> None:
    bars: list[tqdm] = []

    class Relay(tqdm):
        """Takes the place of the library's bars. Xet makes a second, for its compressed bytes."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})
            bars.append(self)
            self.update(options.get("initial"))

        def update(self, n: Any = 1) -> None:
            advance(int(n or 0) * (self is bars[0]))

    _ask(name, partial(huggingface_hub.hf_hub_download, filename=str(path), tqdm_class=Relay))


def read_range(name: str, path: PurePosixPath, start: int, stop: int) -> bytes:
    def request(repository: str, revision: str) -> bytes:
        url = huggingface_hub.hf_hub_url(repository, str(path), revision=revision)
        wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        options = {"follow_redirects": True, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
        stream: Any = huggingface_hub.get_session().stream
        with stream("GET", url, headers=build_hf_headers() | wanted, **options) as response:
            hf_raise_for_status(response)
            if int(response.headers.get("Content-Length", -1)) != stop - start:
                raise OSError("it does not serve a part of a file")
            return response.read()

    return _ask(name, request)


def _ask(name: str, request: Callable[..., T]) -> T:
    """`request` takes a repository and a revision."""
    repository, revision, _ = HubId.parse(name)
    known, key = _known.get() or _Known(), (repository, revision or "main")
    commits = known.commits
    trust(home := home_of(repository))
    trust(home.resolve())
    try:
        if key not in commits:
            commits[key] = (None if known.is_latest else pinned(name)) or _commit_of(*key)
        return _patiently(partial(request, repository, revision=commits[key]))
    except Exception as error:  # those of the hub library, its HTTP client and the file system
        raise OutOfReach(
            f"{name} is not a local path, and the Hugging Face Hub did not provide it: "
            + _reason(error, repository)
        ) from None


def home_of(repository: str) -> Path:
    folder = f"models--{repository.replace('/', '--')}"
    return Path(constants.HF_HUB_CACHE).expanduser().absolute() / folder


def _commit_of(repository: str, revision: str) -> str:
    """If the hub cannot say, it is the last that it gave, which the library's cache keeps."""
    if re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    ref = home_of(repository) / "refs" / revision
    try:
        found = _patiently(partial(huggingface_hub.model_info, repository, revision=revision))
    except errors.RevisionNotFoundError:
        raise
    except Exception:
        if not ref.is_file():
            raise
        return ref.read_text().strip()
    with suppress(OSError):  # the cache may be one that others fill
        ref.parent.mkdir(parents=True, exist_ok=True)
        write_whole(ref, str(found.sha).encode())
    return str(found.sha)


def _patiently(request: Callable[[], T]) -> T:
    for wait in _WAITS:
        try:
            return request()
        except Exception as error:
            if not _may_pass(error):
                raise
            log.info("Asking the Hugging Face Hub again in %g s: %s", wait, _first_line(error))
        time.sleep(wait)
    return request()


def _may_pass(error: BaseException | None) -> bool:
    """A machine with no network is not kept waiting."""
    if error is None:
        return False
    status = getattr(getattr(error, "response", None), "status_code", None)
    is_passing = status in _PASSING_STATUSES or type(error).__name__ in _BROKEN_OFF
    return is_passing or _may_pass(error.__cause__)


def _reason(error: Exception, repository: str) -> str:
    if huggingface_hub.is_offline_mode():
        return "it has not been downloaded, and HF_HUB_OFFLINE is set"
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return "it has no such file"
    if isinstance(error, errors.GatedRepoError):
        return (
            f"it is gated: accept its terms at {constants.ENDPOINT}/{repository}, and then set "
            "HF_TOKEN to a token of that account, or run `hf auth login`"
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return "it does not exist, or needs a token: set HF_TOKEN, or run `hf auth login`"
    return _first_line(error)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
