"""Which keys of `[speculative]` go together."""

from msgspec.structs import replace

from jaxinfer.config.schema import MAX_DRAFT_TOKENS, Model, Settings, Speculative
from jaxinfer.errors import ConfigError

WITHOUT_NETWORK = "auto", "none", "ngram"
_MOST_TOKENS = {"mtp": 5}
COMPANIONS = {
    "draft": "a smaller model with the same vocabulary",
    "dflash": "a DFlash checkpoint that was trained for this model",
    "dflash2": "a DFlash2 checkpoint that was trained for this model",
}


def check_speculative(settings: Speculative) -> None:
    """All that can be told without the model."""
    backend, tokens = settings.backend, settings.draft_tokens
    chosen = f'speculative.backend is "{backend}"'
    allowed = range(1, 1 + _MOST_TOKENS.get(backend, MAX_DRAFT_TOKENS))
    if backend == "none" and tokens:
        raise ConfigError(f"speculative.draft_tokens is {tokens}, but {chosen}")
    if backend != "none" and tokens not in (None, *allowed, *[0] * (backend == "auto")):
        raise ConfigError(f"speculative.draft_tokens must be from 1 to {allowed[-1]}, as {chosen}")
    if backend in COMPANIONS and not settings.model:
        raise ConfigError(f"{chosen}, so speculative.model must name {COMPANIONS[backend]}")
    if backend not in COMPANIONS and settings.model:
        raise ConfigError(f"speculative.model is set, but {chosen}, which takes none")
    if settings.proposal_head == "optimized" and backend in WITHOUT_NETWORK:
        raise ConfigError(f'speculative.proposal_head is "optimized", but {chosen}, which has none')
    if settings.proposal_rows and settings.proposal_head == "full":
        raise ConfigError('speculative.proposal_rows needs speculative.proposal_head = "optimized"')


def companion_source(settings: Settings) -> Model:
    source, model = Model(settings.speculative.model), settings.model
    if model.random_weights:
        return replace(source, random_weights=True, quantize=model.quantize)
    return source
