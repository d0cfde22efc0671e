"""`jaxinfer bench`: how fast a model runs here, or behind a server."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from jaxinfer.cli.arguments import Source, with_source
from jaxinfer.config.values import format_bytes
from jaxinfer.errors import ConfigError

if TYPE_CHECKING:
    from jaxinfer.bench.traffic import Report


@with_source
def bench(
    source: Source,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The prompt to prefill.")] = 512,
    tokens: Annotated[int, typer.Option(min=2, help="Tokens each request decodes.")] = 128,
    depth: Annotated[int, typer.Option(min=1, help="The context at which decoding starts.")] = 1,
    requests: Annotated[
        int, typer.Option(min=1, help="Requests that decode at once. With --url, in all.")
    ] = 1,
    repeat: Annotated[int, typer.Option(min=1, help="Runs to take the median of.")] = 3,
    url: Annotated[
        str | None,
        typer.Option(help="An OpenAI-compatible server, whose name for the model MODEL then is."),
    ] = None,
    rate: Annotated[
        float, typer.Option(min=0, help="With --url, requests a second. 0 sends all at once.")
    ] = 0,
    ignore_eos: Annotated[
        bool, typer.Option(help="With --url, ask for replies of full length.")
    ] = True,
    api_key: Annotated[
        str | None, typer.Option(envvar="JAXINFER_API_KEY", help="With --url.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure prefill, decode and memory, or a server's throughput and latency."""
    if url:
        if not source.model:
            raise ConfigError("name the MODEL as the server does")
        if source != Source(source.model) or depth != 1 or repeat != 3:
            raise ConfigError("the model's settings, --depth and --repeat do not apply with --url")
        from jaxinfer.bench.traffic import Traffic, send_traffic

        traffic = Traffic(url, source.model, requests, rate, prompt_tokens, tokens, ignore_eos)
        return _print_report(send_traffic(traffic, api_key), as_json)
    if rate or not ignore_eos:
        raise ConfigError("--rate and --no-ignore-eos need --url")
    settings = source.settings()
    from jaxinfer.bench.measure import Workload, measure

    workload = Workload(prompt_tokens, tokens, depth, requests, repeat)
    result = measure(settings, workload)
    if as_json:
        print(json.dumps(asdict(workload) | asdict(result)))
        return
    print(f"{result.model} on {result.device}, {result.kernels}")
    for label, figure in [
        ("start-up", f"{result.load_s:.2f} s"),
        (f"prefill of {prompt_tokens}", f"{result.prefill_tokens_per_s:.1f} tokens/s"),
        ("time to first token", f"{1000 * result.time_to_first_token_s:.0f} ms"),
        (f"decode of {requests} x {tokens}", f"{result.decode_tokens_per_s:.1f} tokens/s"),
        ("weights and KV read", f"{result.decode_gb_per_s:.1f} GB/s"),
        ("peak memory", format_bytes(result.peak_memory_bytes)),
    ]:
        print(f"  {label:<22}{figure}")


def _print_report(report: "Report", as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(report)))
        return
    print(f"{report.completed} requests in {report.seconds:.1f} s, {report.requests_per_s:.2f}/s")
    if report.failed:
        print(f"{report.failed} more failed, the first with: {report.first_failure}")
    print(f"  {'prompts':<22}{report.prompt_tokens_per_s:.1f} tokens/s")
    print(f"  {'replies':<22}{report.output_tokens_per_s:.1f} tokens/s")
    for label, percentiles in [
        ("time to first token", report.time_to_first_token_s),
        ("time per token", report.time_per_token_s),
        ("latency", report.latency_s),
    ]:
        print(
            f"  {label:<22}" + ", ".join(f"{n} {1000 * s:.1f} ms" for n, s in percentiles.items())
        )
