"""Which GGUF a hub id without a file stands for. The answer is kept, for starts with no network."""

from contextlib import suppress
from pathlib import Path

from jaxinfer.config.hub_ids import HubId, is_hub_id
from jaxinfer.errors import ConfigError, OutOfReach
from jaxinfer.loader.conversion_folders import of_source
from jaxinfer.platform.storage import cache_folder, cache_root, digest, write_whole


def resolved(name: str, *, anew: bool = False) -> str:
    """Any other name stays as it is."""
    if not is_hub_id(name) or HubId.parse(name).is_file:
        return name
    if not anew and (known := remembered(name) or (name if of_source(name) else None)):
        return known
    from jaxinfer.converters import hub, hub_models

    with suppress(OutOfReach), hub.one_revision():  # opening the model will explain
        with suppress(OutOfReach):
            found = hub_models.chosen_gguf(name, hub.published_files(name))
            with suppress(OSError, ConfigError):
                write_whole(cache_folder("names") / digest(name), found.encode())
            return found
        return remembered(name) or hub_models.chosen_gguf(name, hub.list_files(name))
    return name


def remembered(name: str) -> str | None:
    with suppress(OSError, ValueError):
        if is_hub_id(known := _path(name).read_text()):
            return known
    return None


def forget(name: str) -> None:
    _path(name).unlink(missing_ok=True)


def _path(name: str) -> Path:
    return cache_root() / "names" / digest(name)
