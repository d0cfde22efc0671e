"""A loaded model for each task that transcribes."""

import logging

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.config import Settings
from jaxinfer.errors import ModelError
from jaxinfer.loader.deployment import Deployment
from jaxinfer.loader.models import LoadedModel
from jaxinfer.loader.planning import conformer_plan_for, plan_for
from jaxinfer.loader.sources import open_model
from jaxinfer.loader.stored_plans import stored
from jaxinfer.models.task import Use
from jaxinfer.models.whisper import Whisper
from jaxinfer.platform.device import find_device
from jaxinfer.runtime.encoders.conformer import ConformerRunner
from jaxinfer.speech.conformer import ConformerRecognizer
from jaxinfer.speech.conformer_engine import ConformerEngine
from jaxinfer.speech.transcriber import Transcriber
from jaxinfer.speech.whisper import WhisperRecognizer
from jaxinfer.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class SpeechModel(LoadedModel):
    use: Use = "transcribe"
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
            model = (source := self.plan.encoders.source) and source.network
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
        bundle, device = self._open(settings), find_device(settings.engine.device)
        plan = stored(conformer_plan_for, settings, bundle, device)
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

    @staticmethod
    def within(settings: Settings, bundle: Bundle, budget: int) -> tuple[Settings, int]:
        plan = stored(conformer_plan_for, settings, bundle, find_device(settings.engine.device))
        return settings, plan.placement.weight_bytes


def _speech_tokenizer(bundle: Bundle) -> Tokenizer:
    if bundle.tokenizer_json is None:
        raise ModelError(f"{bundle.info.name} has no tokenizer, so it cannot transcribe")
    return Tokenizer(bundle.tokenizer_json)
