"""What every front needs of a model, whether it reads text or hears speech."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jaxinfer.config import Settings
from jaxinfer.engine.figures import Watched
from jaxinfer.errors import RequestError
from jaxinfer.speech.transcriber import Transcriber
from jaxinfer.text.tokenizer import Tokenizer


class Loaded:
    settings: Settings
    name: str
    description: str
    max_concurrency: int  # of a replica
    close: Callable[[], object]
    engine: Watched

    @contextmanager
    def _starting(self, close: Callable[[], object]) -> Iterator[None]:
        """`close` also runs if the start fails, when this is dropped, and at exit.

        In a forked child it does not, as that would stop the parent's workers.
        """
        owner = os.getpid()
        self.close = weakref.finalize(self, lambda: os.getpid() == owner and close())
        try:
            yield
        except BaseException:
            self.close()
            raise

    @property
    def stopped(self) -> str | None:
        """Why, once it has."""
        return self.engine.stopped

    @property
    def adapters(self) -> list[str]:
        return []

    @property
    def tokenizer(self) -> Tokenizer:
        raise NotImplementedError

    @property
    def transcriber(self) -> Transcriber:
        raise RequestError(f"{self.name} is not a speech model, so it cannot transcribe")
