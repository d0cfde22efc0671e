"""`jaxinfer bench`: how fast a model runs here."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from jaxinfer.cli.arguments import Card, Model, Overrides, read_settings
from jaxinfer.config.values import format_bytes
from jaxinfer.measure import Workload, measure


def bench(
    model: Model,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The prompt to prefill.")] = 512,
    tokens: Annotated[int, typer.Option(min=2, help="Tokens each request decodes.")] = 128,
    depth: Annotated[int, typer.Option(min=1, help="The context at which decoding starts.")] = 1,
    requests: Annotated[int, typer.Option(min=1, help="Requests that decode at once.")] = 1,
    repeat: Annotated[int, typer.Option(min=1, help="Runs to take the median of.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    card: Card = None,
    overrides: Overrides = None,
) -> None:
    """Measure prefill, decode and memory."""
    workload = Workload(prompt_tokens, tokens, depth, requests, repeat)
    result = measure(read_settings(model, overrides, {"model.card": card}), workload)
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
