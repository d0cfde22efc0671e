"""`jaxinfer perplexity`."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from jaxinfer.cli.arguments import Source, read_text, with_source
from jaxinfer.errors import RequestError


@with_source
def perplexity(
    source: Source,
    text: Annotated[Path, typer.Option(help="A UTF-8 file.")],
    tokens: Annotated[int | None, typer.Option(min=1, help="Predict only this many.")] = None,
    window: Annotated[int, typer.Option(min=1, help="Tokens predicted in one context.")] = 512,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A baseline.  [default: MODEL]")
    ] = None,
    against_set: Annotated[
        list[str] | None,
        typer.Option(metavar="SECTION.KEY=VALUE", help="A setting of the baseline."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure perplexity on a text, and KL divergence from a baseline."""
    content = read_text(text)
    alone = ["engine.max_concurrency=1"]  # keeps two models' pools small
    settings = [replace(source, overrides=alone + (source.overrides or [])).settings()]
    if against or against_set:
        baseline = Source(against) if against else Source(source.model, source.config)
        shared = {"engine.max_context": source.max_context, "engine.threads": source.threads}
        settings.append(replace(baseline, overrides=alone + (against_set or [])).settings(shared))
    from jaxinfer.bench.perplexity import score_windows
    from jaxinfer.loader.models import TextModel
    from jaxinfer.text.windows import windows_of

    processors = [TextModel(each, compile_all=False) for each in settings]
    if any(processor.plan.task.is_seq2seq for processor in processors):
        raise RequestError("an encoder-decoder has no perplexity on one text")
    ours, *others = processors

    ids = ours.tokenizer.encode(content)
    if others and others[0].tokenizer.encode(content) != ids:
        raise RequestError("the two models tokenize the text differently")
    bos = ours.prompts.bos_token_id
    windows = windows_of(ids, bos, tokens, min(window, *(p.plan.max_context for p in processors)))
    if not windows:
        raise RequestError(f"{text} is too short to predict a token of")
    scores = score_windows(ours, others[0] if others else None, windows)

    figures = {"tokens": scores.tokens, "perplexity": scores.perplexity}
    figures |= asdict(scores.comparison) if scores.comparison else {}
    lines = (f"{name.replace('_', ' '):<21}{value:.6g}" for name, value in figures.items())
    print(json.dumps(figures) if as_json else "\n".join(lines))
