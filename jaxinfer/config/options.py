"""What one request may set, over the defaults from `[generation]`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from jaxinfer.config.keys import BadKey, find_key, replace
from jaxinfer.config.schema import Sampling, Settings
from jaxinfer.config.values import DEFAULT, UNBUILT, Count, Positive
from jaxinfer.errors import RequestError


class Options(Sampling, frozen=True):
    max_tokens: Annotated[Positive | None, DEFAULT] = None
    chat: bool = True
    ignore_eos: bool = False
    stop_token_ids: tuple[Count, ...] = ()
    repetition_penalty: Annotated[Any, UNBUILT] = None
    stop: Annotated[Any, UNBUILT] = None
    logprobs: Annotated[Any, UNBUILT] = None
    tools: Annotated[Any, UNBUILT] = None
    json_schema: Annotated[Any, UNBUILT] = None
    regex: Annotated[Any, UNBUILT] = None
    choice: Annotated[Any, UNBUILT] = None
    grammar: Annotated[Any, UNBUILT] = None


def default_options(settings: Settings) -> Options:
    generation = settings.generation
    return Options(
        **msgspec.structs.asdict(generation.sampling),
        max_tokens=generation.max_tokens,
        ignore_eos=generation.ignore_eos,
    )


def read_options(given: Mapping[str, Any], defaults: Options) -> Options:
    """None leaves an option as configured."""
    try:
        keys = {name: find_key(Options, name) for name in given}
        values = {n: keys[n].read(v, Path()) for n, v in given.items() if v is not None}
    except BadKey as error:
        raise RequestError(str(error)) from None
    return replace(defaults, values)
