"""`jaxinfer batch`: a file of requests in OpenAI's Batch format, and a file of their results."""

import sys
from typing import Annotated

from typer import Argument, Option

from jaxinfer.cli.arguments import Source, Spec, spec_flags, with_source
from jaxinfer.cli.output import show
from jaxinfer.config.values import expanded
from jaxinfer.errors import ConfigError


@with_source
def batch(
    source: Source,
    requests: Annotated[
        str | None, Argument(metavar="IN", help="A request on each line. - is stdin.")
    ] = None,
    results: Annotated[
        str | None, Argument(metavar="OUT", help="Gets a result on each line, as each ends.")
    ] = None,
    retry_errors: Annotated[
        bool, Option("--retry-errors", help="Drop the errors from OUT, and run those rows again.")
    ] = False,
    spec: Spec = None,
) -> None:
    """Answer a file of requests. After any stop, the same command goes on."""
    if results is None:
        (source, requests), results = source.split(None), requests
    if requests is None or results is None:
        raise ConfigError("name the file of requests, and one for the results")
    settings = source.settings(spec_flags(spec))
    from jaxinfer.serve.batch.job import run_batch

    out = run_batch(settings, expanded(requests), expanded(results), retries=retry_errors)
    if out.failed:
        show(f"warning: the first error is that of {out.first_error}\n", sys.stderr)
    show(f"{results}: {len(out.done) - out.failed} answered, {out.failed} failed\n", sys.stdout)
