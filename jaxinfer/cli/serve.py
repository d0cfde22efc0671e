"""`jaxinfer serve`."""

from typing import Annotated

from typer import Option

from jaxinfer.cli.arguments import Source, Spec, spec_flags, with_source


@with_source
def serve(
    source: Source,
    host: Annotated[str | None, Option(help="To listen on.  [default: 127.0.0.1]")] = None,
    port: Annotated[int | None, Option(help="0 picks a free one.  [default: 8080]")] = None,
    spec: Spec = None,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a chat page."""
    flags = {"server.host": host, "server.port": port} | spec_flags(spec)
    settings = source.settings(flags, log_level="info")
    from jaxinfer.serve import server

    server.serve(settings)
