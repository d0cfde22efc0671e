"""Opening a source's conversion, and making it again when it is stale or damaged."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

from jaxinfer.checkpoint import packed_folders
from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.checkpoint.origin import Origin
from jaxinfer.checkpoint.reader import NewerFormat, Replaced, read_checkpoint
from jaxinfer.converters.locating import CONVERTER_VERSION
from jaxinfer.converters.watching import Watch
from jaxinfer.errors import Error, ModelError, OutOfReach
from jaxinfer.loader.conversion_folders import Conversion, folder_of, of_source
from jaxinfer.loader.provenance import Provenance
from jaxinfer.platform.storage import (
    cache_root,
    discard,
    exclusively,
    folder_size,
    note_growth,
    note_use,
)

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_DAMAGED = "damaged"  # a file that tells every process so, and why
_RETRIES = 4  # of a start: a model, its drafter and their head may each be damaged
_CHANGED = "its source has changed"


def _open(conversion: Conversion) -> Bundle:
    folder, provenance = conversion.folder, conversion.provenance
    if (mark := folder / _DAMAGED).exists():
        raise _refusal(folder, mark.read_text(errors="replace"))
    bundle = read_checkpoint(folder, _refusal)
    if provenance and not provenance.has_its_texts(folder):
        raise _refusal(folder, "its manifest, tokenizer or template has been altered")
    return bundle


def flaw(conversion: Conversion) -> str:
    """Why no start would use it again."""
    try:
        _open(conversion)
    except (NewerFormat, OutOfReach):
        return ""
    except ModelError:
        return "it is damaged"
    try:
        return "" if conversion.is_current() else _CHANGED
    except OutOfReach:
        return ""
    except ModelError:
        return "its source is gone"


def cached(origin: Origin, *, reread: bool = False) -> Bundle | None:
    """Its conversion, if that is current and shows no damage."""
    conversion = Conversion.at(folder_of(origin))
    if not (conversion and conversion.is_current(reread=reread)):
        return None
    try:
        bundle = _open(conversion)
    except OutOfReach:
        raise
    except ModelError as error:
        log.log(logging.WARNING if reread else logging.DEBUG, "%s", error)
        return None
    note_use(conversion.folder)
    return bundle


def converted(
    read: Callable[[], Bundle], origin: Origin, fits: Callable[[Bundle], bool] = lambda _: True
) -> Bundle:
    """From the cache, into which it is first converted unless one that `fits` is there."""
    if (bundle := cached(origin)) and fits(bundle):
        return bundle

    def seal(partial: Path, watch: Watch) -> None:
        Provenance.of(partial, origin, watch).save(partial)

    def replacing() -> Bundle:
        bundle = read()  # first, as a source that is away or half there must cost nothing
        discard(folder)
        return bundle

    folder = folder_of(origin)
    with exclusively(f"making {folder.name}"):
        if (bundle := cached(origin, reread=True)) and fits(bundle):
            return bundle
        from jaxinfer.converters.conversion import save  # with every reader and family

        save(replacing, origin, folder, seal)
        note_growth(folder_size(folder))
        _discard_stale(origin)
        return read_checkpoint(folder, _refusal)


def _discard_stale(origin: Origin) -> None:
    """The other conversions of what its files used to hold."""
    for other in of_source(origin.source):
        with suppress(OSError):
            if other.origin.converter <= CONVERTER_VERSION and flaw(other) == _CHANGED:
                discard(other.folder)
                discard(packed_folders.folder_for(other.folder))


def earlier(*origins: Origin) -> Bundle | None:
    """The last conversion that an older converter made of the same files, in one of those ways."""
    older = [
        c for c in of_source(origins[0].source) if any(o.supersedes(c.origin) for o in origins)
    ]
    for conversion in sorted(older, key=lambda c: -c.origin.converter):
        with suppress(ModelError):
            if conversion.is_current():
                bundle = _open(conversion)
                note_use(conversion.folder)
                return bundle
    return None


def despite_damage(start: Callable[P, T]) -> Callable[P, T]:
    """Weights are checked as they load, perhaps by a worker. Starting again converts them anew."""

    @wraps(start)
    def persistently(*arguments: P.args, **options: P.kwargs) -> T:
        for _ in range(_RETRIES):
            known = _damaged()
            try:
                return start(*arguments, **options)
            except Error as error:  # another process may have found the damage, and mended it
                if _damaged() <= known and not isinstance(error, Replaced):
                    raise
        return start(*arguments, **options)

    return persistently


def _damaged() -> set[Path]:
    return set(cache_root().glob(f"models/*/{_DAMAGED}"))


def _refusal(folder: Path, cause: str) -> ModelError:
    with suppress(OSError), (folder / _DAMAGED).open("x", errors="replace") as mark:
        mark.write(cause)
    is_marked = os.path.exists(folder / _DAMAGED)  # noqa: PTH110 (it never raises)
    remedy = "a start makes it again" if is_marked else "the cache cannot be written to mend it"
    return ModelError(f"the conversion {folder} is damaged, and {remedy}: {cause}")
