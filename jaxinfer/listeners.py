"""Speech models, loaded."""

from jaxinfer.checkpoint import Bundle
from jaxinfer.config import Settings
from jaxinfer.deployment import Deployment
from jaxinfer.engine.acoustic import AcousticEngine
from jaxinfer.errors import ModelError
from jaxinfer.loaded import Loaded
from jaxinfer.models.whisper import Whisper
from jaxinfer.runtime.encoders.conformer import AcousticRunner
from jaxinfer.runtime.encoders.conformer_plan import AcousticPlan
from jaxinfer.speech.acoustic import AcousticRecognizer
from jaxinfer.speech.recognizer import Recognizer
from jaxinfer.speech.transcriber import Transcriber
from jaxinfer.speech.whisper import WhisperRecognizer
from jaxinfer.text.tokenizer import Tokenizer


def speech_tokenizer(bundle: Bundle) -> Tokenizer:
    if bundle.tokenizer_json is None:
        raise ModelError(f"{bundle.info.name} has no tokenizer, so it cannot transcribe")
    return Tokenizer(bundle.tokenizer_json)


class Listener(Loaded):
    def __init__(self, settings: Settings, bundle: Bundle) -> None:
        self.settings, self.name = settings, bundle.info.name
        self._tokenizer = speech_tokenizer(bundle)

    def _start(self, recognizer: Recognizer, bundle: Bundle) -> None:
        self._transcriber = Transcriber(recognizer, bundle, self.settings)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @property
    def transcriber(self) -> Transcriber:
        return self._transcriber


class WhisperListener(Listener):
    def __init__(self, settings: Settings, bundle: Bundle, *, compile_all: bool) -> None:
        super().__init__(settings, bundle)
        deployment = Deployment(settings, compile_all=compile_all)
        self.plan, self.description = deployment.plan, deployment.plan.describe()
        self.max_concurrency = self.plan.buckets.max_rows
        with self._starting(deployment.close):
            model = self.plan.model
            assert isinstance(model, Whisper)
            self.engine = engine = deployment.start()
            known = self.tokenizer, model.config, bundle.info.generation
            self._start(WhisperRecognizer(engine, *known, settings), bundle)


class AcousticListener(Listener):
    def __init__(
        self, settings: Settings, bundle: Bundle, plan: AcousticPlan, *, compile_all: bool
    ) -> None:
        super().__init__(settings, bundle)
        runner = AcousticRunner(plan)
        if compile_all:
            runner.prepare()
        self.engine = engine = AcousticEngine(runner.load())
        self.description, self.max_concurrency = plan.describe(), plan.max_rows
        with self._starting(engine.close):
            self._start(AcousticRecognizer(engine, self.tokenizer), bundle)
