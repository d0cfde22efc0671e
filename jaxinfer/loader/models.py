"""A loaded model for each task, and what every front may ask of one."""

import logging
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from jaxinfer.checkpoint import Bundle
from jaxinfer.config import Settings
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.stats import EngineStats
from jaxinfer.errors import ModelError, RequestError
from jaxinfer.frontend.processor import Processor, prompts_and_stops
from jaxinfer.loader.conversions import despite_damage
from jaxinfer.loader.deployment import Deployment
from jaxinfer.loader.planning import conformer_plan_for, plan_for
from jaxinfer.loader.sources import open_model
from jaxinfer.loader.validation import task_of
from jaxinfer.models import Task
from jaxinfer.models.whisper import Whisper
from jaxinfer.runtime.encoders.conformer import ConformerRunner
from jaxinfer.spec_decode.selection import check_speculative
from jaxinfer.speech.conformer import ConformerRecognizer
from jaxinfer.speech.conformer_engine import ConformerEngine
from jaxinfer.speech.transcriber import Transcriber
from jaxinfer.speech.whisper import WhisperRecognizer
from jaxinfer.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class LoadedModel:
    settings: Settings
    name: str
    description: str
    max_concurrency: int  # of a replica
    close: Callable[[], object]
    engine: EngineStats

    def __init__(self, settings: Settings, *, compile_all: bool) -> None:
        raise NotImplementedError

    @staticmethod
    def describe(settings: Settings, bundle: Bundle) -> str:
        """How it would run, without loading it. It raises what loading would."""
        raise NotImplementedError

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


class TextModel(Processor, LoadedModel):
    engine: Engine

    @despite_damage
    def __init__(self, settings: Settings, *, compile_all: bool) -> None:
        deployment = Deployment(settings, compile_all=compile_all)
        plan, held = deployment.plan, ExitStack()
        self.name, self.description = plan.bundle.info.name, plan.describe()
        self.max_concurrency = plan.buckets.max_rows
        held.callback(deployment.close)
        with self._starting(held.close):
            if plan.task.is_speech:
                raise ModelError(f"{self.name} only transcribes audio: use jaxinfer transcribe")
            super().__init__(settings, plan, deployment.start, held)

    @staticmethod
    def describe(settings: Settings, bundle: Bundle) -> str:
        prompts_and_stops(settings, plan := plan_for(settings, bundle))
        return plan.describe()


class SpeechModel(LoadedModel):
    _transcriber: Transcriber

    def _open(self, settings: Settings) -> Bundle:
        bundle = open_model(settings.model)
        self.settings, self.name = settings, bundle.info.name
        self._tokenizer = _speech_tokenizer(bundle)
        return bundle

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @property
    def transcriber(self) -> Transcriber:
        return self._transcriber


class WhisperModel(SpeechModel):
    def __init__(self, settings: Settings, *, compile_all: bool) -> None:
        bundle, deployment = self._open(settings), Deployment(settings, compile_all=compile_all)
        self.plan, self.description = deployment.plan, deployment.plan.describe()
        self.max_concurrency = self.plan.buckets.max_rows
        with self._starting(deployment.close):
            model = self.plan.model
            assert isinstance(model, Whisper)
            self.engine = engine = deployment.start()
            known = self.tokenizer, model.config, bundle.info.generation
            recognizer = WhisperRecognizer(engine, *known, settings)
            self._transcriber = Transcriber(recognizer, bundle, settings)

    @staticmethod
    def describe(settings: Settings, bundle: Bundle) -> str:
        _speech_tokenizer(bundle)
        return plan_for(settings, bundle).describe()


class ConformerModel(SpeechModel):
    def __init__(self, settings: Settings, *, compile_all: bool) -> None:
        plan = conformer_plan_for(settings, bundle := self._open(settings))
        self.description, self.max_concurrency = plan.describe(), plan.max_rows
        log.info("%s", self.description)
        runner = ConformerRunner(plan)
        if compile_all:
            runner.prepare()
        self.engine = engine = ConformerEngine(runner.load())
        with self._starting(engine.close):
            recognizer = ConformerRecognizer(engine, self.tokenizer)
            self._transcriber = Transcriber(recognizer, bundle, settings)

    @staticmethod
    def describe(settings: Settings, bundle: Bundle) -> str:
        _speech_tokenizer(bundle)
        return conformer_plan_for(settings, bundle).describe()


_BY_TASK: dict[Task, type[LoadedModel]] = {
    Task.GENERATE: TextModel,
    Task.SEQ2SEQ: TextModel,
    Task.SPEECH_SEQ2SEQ: WhisperModel,
    Task.SPEECH_TRANSDUCE: ConformerModel,
}


def model_type(bundle: Bundle) -> type[LoadedModel]:
    return _BY_TASK[task_of(bundle)]


@despite_damage
def load_model(settings: Settings, *, compile_all: bool) -> LoadedModel:
    check_speculative(settings.speculative)  # before any download
    return model_type(open_model(settings.model))(settings, compile_all=compile_all)


def for_text(loaded: LoadedModel) -> TextModel:
    if not isinstance(loaded, TextModel):
        raise RequestError(f"{loaded.name} is a speech model, so it only transcribes")
    return loaded


def _speech_tokenizer(bundle: Bundle) -> Tokenizer:
    if bundle.tokenizer_json is None:
        raise ModelError(f"{bundle.info.name} has no tokenizer, so it cannot transcribe")
    return Tokenizer(bundle.tokenizer_json)
