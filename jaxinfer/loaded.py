"""What every front needs of a model, whether it reads text or hears speech."""

from collections.abc import Callable

from jaxinfer.config import Settings
from jaxinfer.engine.engine import Engine
from jaxinfer.errors import RequestError
from jaxinfer.speech.transcriber import Transcriber
from jaxinfer.text.tokenizer import Tokenizer


class Loaded:
    settings: Settings
    name: str
    description: str
    close: Callable[[], object]
    engine: Engine | None = None  # only a model with a paged cache has one

    @property
    def stopped(self) -> str | None:
        """Why, once it has."""
        raise NotImplementedError

    @property
    def adapters(self) -> list[str]:
        return list(self.engine.adapters.loaded) if self.engine else []

    @property
    def tokenizer(self) -> Tokenizer:
        raise NotImplementedError

    @property
    def transcriber(self) -> Transcriber:
        raise RequestError(f"{self.name} is not a speech model, so it cannot transcribe")
