"""Which GGUF a hub id without a file stands for. The answer is kept, for starts with no network."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from jaxinfer.config.hub_ids import HubId, is_hub_id
from jaxinfer.converters.hub_pins import pinned
from jaxinfer.errors import ConfigError, OutOfReach
from jaxinfer.loader.conversion_folders import of_source
from jaxinfer.platform.storage import read_record, record_path, write_record

_new_choices = ContextVar[dict[str, str] | None]("new choices", default=None)


def resolved(name: str) -> str:
    """Any other name stays as it is."""
    if not is_hub_id(name) or HubId.parse(name).is_file:
        return name
    known, new = remembered(name), _new_choices.get()
    if new is None and (of_source(known or name) or pinned(known or name)):
        return known or name
    from jaxinfer.converters import hub, hub_models

    with suppress(OutOfReach), hub.one_revision():  # opening the model will explain
        with suppress(OutOfReach):
            found = hub_models.chosen_gguf(name, hub.published_files(name))
            (_remember if new is None else new.__setitem__)(name, found)
            return found
        return known or hub_models.chosen_gguf(name, hub.list_files(name))
    return name


@contextmanager
def choosing_anew() -> Iterator[None]:
    """At the hub's latest commits. The earlier choices stay unless the block succeeds."""
    from jaxinfer.converters import hub

    token = _new_choices.set(chosen := dict[str, str]())
    try:
        with hub.one_revision(latest=True):
            yield
    finally:
        _new_choices.reset(token)
    for name, found in chosen.items():
        _remember(name, found)


def remembered(name: str) -> str | None:
    return known if is_hub_id(known := read_record(record_path(name))) else None


def _remember(name: str, found: str) -> None:
    with suppress(OSError, ConfigError):
        write_record(record_path(name), found)
