"""A JAX/XLA inference runtime, compiled ahead of time. The names below are the public API."""

from pkgutil import extend_path

# In a checkout, the native library and the subpackages kept at the top level are found elsewhere.
__path__ = extend_path(__path__, __name__)

from jaxinfer.api import LLM, generate, load
from jaxinfer.errors import Error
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
]
