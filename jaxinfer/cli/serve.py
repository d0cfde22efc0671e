"""`jaxinfer serve`."""

from typing import Annotated, Any

from typer import Argument, Option

from jaxinfer.cli.arguments import Source, Spec, spec_flags, with_source
from jaxinfer.config import read_config
from jaxinfer.errors import ConfigError
from jaxinfer.loader.catalog import name_for, read_catalog
from jaxinfer.loader.settings import configure_from


@with_source
def serve(
    source: Source,
    more: Annotated[
        list[str] | None, Argument(metavar="[MORE]...", help="Models that load on first use.")
    ] = None,
    host: Annotated[str | None, Option(help="To listen on.  [default: 127.0.0.1]")] = None,
    port: Annotated[int | None, Option(help="0 picks a free one.  [default: 8080]")] = None,
    spec: Spec = None,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a chat page."""
    flags = {"server.host": host, "server.port": port} | spec_flags(spec)
    layers = source.layers(flags | _tables(more or [], source.quantize))
    if read_config(*layers).settings.models:
        settings, entries = read_catalog(*layers)
    else:
        settings, entries = configure_from(*layers, log_level="info").settings, []
    from jaxinfer.serve import server

    server.serve(settings, entries)


def _tables(sources: list[str], quantize: str | None) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for source in sources:
        if source.lower().endswith(".toml"):
            raise ConfigError(f"{source} is a config file, which only the first argument may be")
        if (name := name_for(source)) in tables:
            raise ConfigError(f"two models would be called {name!r}: name them in [models.NAME]")
        tables[name] = {"path": source, "quantize": quantize}
    return {"models": tables or None}
