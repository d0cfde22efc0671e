"""From a model's name to its weights, and to the settings that come with them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.checkpoint.layout import is_checkpoint
from jaxinfer.checkpoint.reader import read_checkpoint
from jaxinfer.config.hub_ids import is_hub_id
from jaxinfer.config.schema import Model
from jaxinfer.converters.hub_pins import unpin
from jaxinfer.converters.locating import origin_of, source_files, stamp
from jaxinfer.converters.watching import note
from jaxinfer.errors import Error, OutOfReach
from jaxinfer.loader import conversions
from jaxinfer.loader.conversion_folders import folder_of
from jaxinfer.loader.provenance import Provenance
from jaxinfer.platform.storage import digest

log = logging.getLogger(__name__)

_stand_in = ContextVar[tuple[Model, Bundle] | None]("stand_in", default=None)


@contextmanager
def standing_in(model: Model, bundle: Bundle) -> Iterator[None]:
    """Within it, that is what the model opens as."""
    token = _stand_in.set((model, bundle))
    try:
        yield
    finally:
        _stand_in.reset(token)


def own_settings(model: Model) -> dict[str, Any]:
    """Those that come with a model. A conversion keeps them, and then needs no network."""
    if model.random_weights:
        return {}
    with suppress(Error):  # opening the model will explain
        if bundle := conversions.cached(origin_of(model)):
            return bundle.info.settings
    if is_checkpoint(Path(model.path)):
        return read_checkpoint(Path(model.path)).info.settings
    from jaxinfer.converters.conversion import source_settings

    try:
        return source_settings(model)
    except OutOfReach:
        if bundle := _earlier(model):
            return bundle.info.settings
        raise


def open_model(settings: Model) -> Bundle:
    """A checkpoint's bundle. Any other source is first converted into the cache, once."""
    if (given := _stand_in.get()) and given[0] == settings:
        return given[1]
    if settings.random_weights:
        return _read(settings)
    if is_checkpoint(Path(settings.path)) and not settings.quantize:
        if settings.overlay or settings.mmproj:  # which it refuses
            return _read(settings)
        note(*source_files(settings.path))
        return read_checkpoint(Path(settings.path))
    try:
        return conversions.converted(partial(_read, settings), origin_of(settings))
    except OutOfReach as error:  # an earlier conversion does not stand in for a refused source
        if not (bundle := _earlier(settings)):
            raise
        log.warning("Using an older jaxinfer's conversion, which lacks later fixes: %s", error)
        return bundle


def pull_model(settings: Model) -> Bundle:
    """Like `open_model`, but a hub id is brought up to its latest commit."""
    from jaxinfer.converters import hub

    if not is_hub_id(settings.path):
        return open_model(settings)
    with hub.one_revision():
        hub.published_files(settings.path)  # or the last commit that it gave would pass for it
        snapshot, origin = hub.snapshot_of(settings.path), origin_of(settings)

        def is_latest(_: Bundle) -> bool:
            provenance = Provenance.load(folder_of(origin))
            downloads = provenance.downloads if provenance else []
            return any(snapshot.name in Path(path).parts for path in downloads)

        bundle = conversions.converted(partial(_read, settings), origin, is_latest)
    unpin(settings.path)
    return bundle


def _read(settings: Model) -> Bundle:
    from jaxinfer.converters.conversion import read_model  # with every reader and family

    return read_model(settings)


def _earlier(model: Model) -> Bundle | None:
    return conversions.earlier(origin_of(model), origin_of(model, stamp))


def open_proposal_head(settings: Model, bundle: Bundle, rows: int | None) -> Bundle:
    """Of the model that those settings opened. It is made once, and kept in the cache."""
    from jaxinfer.converters.proposal_head import proposal_head

    head = proposal_head(bundle, rows)
    if not bundle.stamp:
        return head
    origin = origin_of(settings)
    origin = replace(origin, options=digest(origin.options, "head", rows))
    head = head.with_info(config=(cut_from := {"cut_from": bundle.checksum}))
    return conversions.converted(lambda: head, origin, lambda kept: kept.info.config == cut_from)
