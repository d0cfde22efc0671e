"""A JAX/XLA inference runtime, compiled ahead of time. The names below are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING

from jaxinfer.errors import Error
from jaxinfer.platform import forks

if TYPE_CHECKING:
    from jaxinfer.api import LLM, generate, load, read_weights
    from jaxinfer.results import Completion, Delta, Logprob, Score, ToolCall
    from jaxinfer.speech.transcript import Segment, Transcript, Word

__all__ = [
    "LLM",
    "Completion",
    "Delta",
    "Error",
    "Logprob",
    "Score",
    "Segment",
    "ToolCall",
    "Transcript",
    "Word",
    "generate",
    "load",
    "read_weights",
]

__version__ = "0.1.0"

forks.watch()


def __getattr__(name: str) -> object:
    """JAX takes seconds to import, so that waits until one of the names is used."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (import_module(f"jaxinfer.{n}") for n in ("results", "api", "speech.transcript"))
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
