"""The conversions in the cache: one for each source and way of reading it."""

import glob
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

import msgspec

from jaxinfer.checkpoint import Bundle, Origin, read_checkpoint
from jaxinfer.checkpoint.manifest import MANIFEST
from jaxinfer.checkpoint.reader import NewerFormat, Replaced
from jaxinfer.converters.conversion import save
from jaxinfer.converters.locating import CONVERTER_VERSION, source_files, stamp
from jaxinfer.converters.watching import Watch, note
from jaxinfer.errors import Error, ModelError, OutOfReach
from jaxinfer.loader.provenance import Provenance
from jaxinfer.platform.storage import cache_folder, cache_root, digest, discard, exclusively

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_DAMAGED = "damaged"  # a file that tells every process so, and why
_RETRIES = 4  # of a start: a model, its drafter and their head may each be damaged
_CHANGED = "its source has changed"
_FirstOrigin = msgspec.defstruct("Origin", ["source", "stamp", "options"])  # of converter 0


class _Info(msgspec.Struct):
    origin: Origin


class _Manifest(msgspec.Struct):
    model: _Info


@dataclass(frozen=True)
class Conversion:
    folder: Path
    origin: Origin
    provenance: Provenance | None  # converter 0 kept none

    @staticmethod
    def at(folder: Path) -> "Conversion | None":
        """Only if we wrote it there, which shows in that its name is a digest of its origin."""
        try:
            if provenance := Provenance.load(folder):
                origin = provenance.origin
            else:
                written = (folder / MANIFEST).read_bytes()
                origin = msgspec.json.decode(written, type=_Manifest).model.origin
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        except OSError as error:
            raise OutOfReach(f"cannot read {folder}: {error.strerror}") from None
        is_ours = folder.name == _folder_name(origin)
        return Conversion(folder, origin, provenance) if is_ours else None

    def open(self) -> Bundle:
        if (mark := self.folder / _DAMAGED).exists():
            raise _refusal(self.folder, mark.read_text(errors="replace"))
        bundle = read_checkpoint(self.folder, _refusal)
        if self.provenance and not self.provenance.has_its_texts(self.folder):
            raise _refusal(self.folder, "its manifest, tokenizer or template has been altered")
        return bundle

    def is_current(self, *, reread: bool = True) -> bool:
        """Whether its source is as it was. Without `reread`, any doubt counts against it."""
        source = self.origin.source
        if not self.provenance:
            return stamp(source) == self.origin.stamp
        note(*(files := source_files(source)), *map(Path, self.provenance.sources))
        if not (touched := self.provenance.touched(files)):
            return True
        if renewed := reread and self.provenance.renewed(touched):
            with suppress(OSError):  # the next start then reads them again
                renewed.save(self.folder)
        return bool(renewed)

    def flaw(self) -> str:
        """Why no start would use it again."""
        try:
            self.open()
        except (NewerFormat, OutOfReach):
            return ""
        except ModelError:
            return "it is damaged"
        try:
            return "" if self.is_current() else _CHANGED
        except OutOfReach:
            return ""
        except ModelError:
            return "its source is gone"


def conversions_named(pattern: str) -> Iterator[Conversion]:
    for folder in sorted(cache_folder("models").glob(pattern + "-" + "[0-9a-f]" * 16)):
        with suppress(OutOfReach):
            if conversion := Conversion.at(folder):
                yield conversion


def cached(origin: Origin, *, reread: bool = False) -> Bundle | None:
    """Its conversion, if that is current and shows no damage."""
    conversion = Conversion.at(_folder(origin))
    if not (conversion and conversion.is_current(reread=reread)):
        return None
    try:
        bundle = conversion.open()
    except OutOfReach:
        raise
    except ModelError as error:
        log.log(logging.WARNING if reread else logging.DEBUG, "%s", error)
        return None
    with suppress(OSError):
        os.utime(conversion.folder)  # for pruning by age
    return bundle


def converted(
    read: Callable[[], Bundle], origin: Origin, fits: Callable[[Bundle], bool] = lambda _: True
) -> Bundle:
    """From the cache, into which it is first converted unless one that `fits` is there."""
    if (bundle := cached(origin)) and fits(bundle):
        return bundle

    def seal(partial: Path, watch: Watch) -> None:
        Provenance.of(partial, origin, watch.states).save(partial)

    def replacing() -> Bundle:
        bundle = read()  # first, as a source that is away or half there must cost nothing
        discard(folder)
        return bundle

    folder = _folder(origin)
    with exclusively(f"making {folder.name}"):
        if (bundle := cached(origin, reread=True)) and fits(bundle):
            return bundle
        save(replacing, origin, folder, seal)
        _discard_stale(origin)
        return read_checkpoint(folder, _refusal)


def _discard_stale(origin: Origin) -> None:
    """The other conversions of what its files used to hold."""
    for other in _of_source(origin):
        with suppress(OSError):
            if other.origin.converter <= CONVERTER_VERSION and other.flaw() == _CHANGED:
                discard(other.folder)


def earlier(*origins: Origin) -> Bundle | None:
    """The last conversion that an older converter made of the same files, in one of those ways."""
    older = [c for c in _of_source(origins[0]) if any(o.supersedes(c.origin) for o in origins)]
    for conversion in sorted(older, key=lambda c: -c.origin.converter):
        with suppress(ModelError):
            if conversion.is_current():
                bundle = conversion.open()
                with suppress(OSError):
                    os.utime(conversion.folder)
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


def _of_source(origin: Origin) -> list[Conversion]:
    named = conversions_named(glob.escape(_stem(origin)))
    return [conversion for conversion in named if conversion.origin.source == origin.source]


def _folder(origin: Origin) -> Path:
    return cache_folder("models") / _folder_name(origin)


def _folder_name(origin: Origin) -> str:
    key = origin if origin.converter else _FirstOrigin(origin.source, origin.stamp, origin.options)
    return f"{_stem(origin)}-{digest(key)[:16]}"


def _stem(origin: Origin) -> str:
    """Short enough for a name of 255 bytes."""
    name = Path(origin.source).name[:80].replace(":", "-").lstrip(".")
    return os.fsencode(name)[:238].decode(errors="ignore")
