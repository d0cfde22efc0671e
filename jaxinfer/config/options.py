"""What one request may set, over the defaults from `[generation]`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, structs

from jaxinfer.config.keys import BadKey, find_key, keys_of
from jaxinfer.config.output_types import TypedSchema, is_type
from jaxinfer.config.schema import (
    Beams,
    BeamScoring,
    EarlyStopping,
    Effort,
    LengthPenalty,
    Replies,
    Sampling,
    Settings,
)
from jaxinfer.config.values import DEFAULT, MODEL, VERBATIM, Count, Notation, Positive, Words
from jaxinfer.errors import RequestError

MAX_STOPS, MAX_STOP_LENGTH, MAX_TOOLS = 64, 1024, 512
MAX_BIASES = 2**20
_HERE = Path()

_Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]
CacheSalt = Annotated[Annotated[str, Meta(max_length=4096)], VERBATIM]
_Bias = Annotated[float, Meta(ge=-100, le=100)]
LogprobsMode = Literal["raw_logprobs", "tempered_logprobs", "processed_logprobs"]
_Alternatives = Annotated[int, Meta(ge=0, le=20)]


def _stops(written: Any, _: Path) -> tuple[str, ...]:
    several = [written] if isinstance(written, str) else written
    return msgspec.convert(several, Annotated[tuple[_Stop, ...], Meta(max_length=MAX_STOPS)])


def _biases(written: Any, _: Path) -> dict[int, float]:
    """JSON's keys are strings, and NumPy's are not `int`."""
    if isinstance(written, Mapping):
        if len(written) > MAX_BIASES:
            raise RequestError(f"logit_bias has more than {MAX_BIASES} tokens")
        written = {str(token): bias for token, bias in written.items()}
    return msgspec.convert(written, dict[Count, _Bias], str_keys=True)


def _alternatives(written: Any, _: Path) -> int | None:
    """True asks for logprobs with no alternatives, and False for none at all."""
    if isinstance(written, bool):
        return 0 if written else None
    return msgspec.convert(written, _Alternatives)


def _schema(written: Any, _: Path) -> Any:
    """A type stands for its schema."""
    if is_type(written):
        return TypedSchema.of(written)
    return msgspec.convert(written, dict[str, Any] | str)


def _kept_tokens(written: Any, _: Path) -> int:
    if not (tokens := msgspec.convert(written, Annotated[int, Meta(ge=-1, lt=2**31)])):
        raise ValueError("expected at least 1, or -1 for as many as fit")
    return tokens


class Options(Sampling, frozen=True):
    """docs/reference/generation.md says what each means."""

    max_tokens: Annotated[Count | None, DEFAULT] = None
    min_tokens: Annotated[Count | None, MODEL] = None
    logit_bias: Annotated[dict[int, float], Notation(_biases)] = {}
    repeat_last_n: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    n: Replies = 1
    logprobs: bool | _Alternatives | None = None
    top_logprobs: _Alternatives | None = None
    logprobs_mode: LogprobsMode = "raw_logprobs"
    prompt_logprobs: Annotated[int | None, Notation(_alternatives)] = None

    num_beams: Annotated[Beams | None, MODEL] = None
    num_return_sequences: Replies = 1
    length_penalty: Annotated[LengthPenalty | None, MODEL] = None
    early_stopping: Annotated[EarlyStopping | None, MODEL] = None
    beam_scoring: Annotated[BeamScoring | None, MODEL] = None

    ignore_eos: bool = False
    stop_token_ids: Annotated[tuple[Count, ...], Meta(max_length=MAX_STOPS)] = ()
    stop: Annotated[tuple[str, ...], Notation(_stops), VERBATIM] = ()
    reasoning_stop: Annotated[tuple[str, ...], Notation(_stops), VERBATIM] = ()
    min_indent: Count = 0
    line_timeout: Count = 0

    adapter: str | None = None
    cache_salt: CacheSalt = ""

    truncate_prompt_tokens: Annotated[int | None, Notation(_kept_tokens)] = None
    truncation_side: Literal["left", "right"] | None = None

    chat: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    thinking: Annotated[bool | None, MODEL] = None
    preserve_thinking: Annotated[bool | None, MODEL] = None
    thinking_budget: Annotated[Positive | None, Words("none")] = None
    reasoning_effort: Annotated[Effort | None, MODEL] = None
    raw_output: bool = False

    tools: Annotated[tuple[dict[str, Any], ...], Meta(max_length=MAX_TOOLS)] = ()
    tool_choice: Annotated[str | dict[str, Any], VERBATIM] = "auto"
    parallel_tool_calls: bool = True

    json_schema: Annotated[
        dict[str, Any] | str | TypedSchema | None, Notation(_schema), VERBATIM
    ] = None
    regex: str | None = None
    choice: Annotated[tuple[str, ...], Meta(min_length=1, max_length=2**16)] | None = None
    grammar: str | None = None

    def updated(self, /, **given: Any) -> Self:
        """A copy with those options, each of which is checked. None leaves one as it is."""
        values = read_given(Options, given)
        return structs.replace(self, **values | _thinking(values)) if values else self

    @property
    def alternatives(self) -> int | None:
        """How many go with each token's logprob. None if logprobs are not wanted."""
        if isinstance(self.logprobs, bool) or self.logprobs is None:
            return self.top_logprobs or (0 if self.logprobs else None)
        return max(self.logprobs, self.top_logprobs or 0)

    @property
    def constraint(self) -> str | None:
        """The name of the one that is given."""
        names = ["json_schema", "regex", "choice", "grammar"]
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) > 1:
            raise RequestError(f"{' and '.join(given)} cannot be combined")
        return next(iter(given), None)


def default_options(settings: Settings) -> Options:
    generation = structs.asdict(settings.generation)
    del generation["stop_tokens"]
    sampling, search = (structs.asdict(generation.pop(name)) for name in ("sampling", "search"))
    return Options(**sampling, **search, **generation)


def read_given(section: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a request's options that are not None. An unknown name is refused even so."""
    try:
        known = keys_of(section)
        wanted = [name for name, value in given.items() if value is not None or name not in known]
        return {name: find_key(section, name).read(given[name], _HERE) for name in wanted}
    except BadKey as error:
        raise RequestError(str(error)) from None


def _thinking(values: Mapping[str, Any]) -> dict[str, bool]:
    """Several options say whether to think, and they must agree."""
    effort, switch = (
        values.get("reasoning_effort"),
        values.get("chat_template_kwargs", {}).get("enable_thinking"),
    )
    said = {
        "thinking": values.get("thinking"),
        "reasoning_effort": effort and effort != "none",
        "chat_template_kwargs.enable_thinking": switch if isinstance(switch, bool) else None,
    }
    on, off = ([name for name, value in said.items() if value is v] for v in (True, False))
    if off and (conflict := on or [name for name in ["thinking_budget"] if values.get(name)]):
        raise RequestError(f"{conflict[0]} conflicts with {off[0]}, which turns thinking off")
    return {"thinking": bool(on)} if on or off else {}
