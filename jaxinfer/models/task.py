"""The kinds of model."""

from collections.abc import Sequence
from enum import Enum
from typing import Literal

from jaxinfer.errors import RequestError

Use = Literal["generate", "transcribe", "embed", "rerank", "classify"]

POOLING = "pooling"  # in the config of any family, what makes a model one that pools


class Task(Enum):
    """What a family does, and so how it is loaded and run. The values are for messages."""

    GENERATE = "text"
    SEQ2SEQ = "encoder-decoder"
    SPEECH_SEQ2SEQ = "Whisper"
    SPEECH_TRANSDUCE = "CTC or transducer"
    POOL = "embedding and classifying"
    DRAFT = "draft"  # it runs only beside another model

    @property
    def is_speech(self) -> bool:
        """`read_config` is then also given its `generation` and `processor` files."""
        return self in (Task.SPEECH_SEQ2SEQ, Task.SPEECH_TRANSDUCE)

    @property
    def is_seq2seq(self) -> bool:
        return self in (Task.SEQ2SEQ, Task.SPEECH_SEQ2SEQ)


def pooling_use(labels: Sequence[str]) -> Use:
    return "classify" if labels[1:] else "rerank" if labels else "embed"


def wrong_use(name: str, own: Use, asked: Use) -> RequestError:
    kind = {
        "generate": "generates text: use generate, or /v1/chat/completions",
        "transcribe": "is a speech model, so it only transcribes",
        "embed": "is an embedding model: use embed, or /v1/embeddings",
        "rerank": "is a reranker: use rerank, or /v1/rerank",
        "classify": "is a classifier: use classify, or /classify",
    }[own]
    lack = "is not a speech model" if asked == "transcribe" else f"cannot {asked}"
    return RequestError(f"{name} {kind}" if own == "transcribe" else f"{name} {lack}. It {kind}")
