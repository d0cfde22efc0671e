"""What every front may ask of a loaded model, and one that generates text."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from msgspec import structs

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.config import Settings
from jaxinfer.distributed.topology import topology_of
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.stats import EngineStats
from jaxinfer.errors import ModelError
from jaxinfer.frontend.processor import Processor, prompts_and_stops
from jaxinfer.loader.conversions import despite_damage
from jaxinfer.loader.deployment import Deployment, devices_for
from jaxinfer.loader.eviction import within_limit
from jaxinfer.loader.sources import open_model
from jaxinfer.loader.stored_plans import stored_plan
from jaxinfer.loader.validation import task_of
from jaxinfer.models.task import Task, Use, wrong_use
from jaxinfer.runtime.kv_plan import LEAST_CONTEXT
from jaxinfer.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxinfer.pooling.processor import PoolingProcessor
    from jaxinfer.speech.transcriber import Transcriber

_KV_SHARE = 4  # an automatic pool takes one such part of a budget that models share


class LoadedModel:
    settings: Settings
    name: str
    use: Use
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

    @staticmethod
    def within(settings: Settings, bundle: Bundle, budget: int) -> tuple[Settings, int]:
        """Its settings among models that share so many bytes, and the bytes that it then takes."""
        device = devices_for(topology_of(settings))[0]
        plan, engine = stored_plan(settings, device), settings.engine
        context = engine.max_context or min(plan.max_context, LEAST_CONTEXT)
        needed = plan.kv.layout.blocks_for(context) * plan.kv.layout.block_bytes
        share = max(needed, min(budget // _KV_SHARE, budget - plan.fixed_bytes))
        if engine.context_capacity is None and plan.kv.bytes > share:
            engine = structs.replace(engine, context_capacity=share)
            plan = stored_plan(settings := structs.replace(settings, engine=engine), device)
        return settings, plan.fixed_bytes + plan.kv.bytes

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
        raise wrong_use(self.name, self.use, "transcribe")

    def pooler(self, use: Use) -> PoolingProcessor:
        raise wrong_use(self.name, self.use, use)


class TextModel(Processor, LoadedModel):
    use: Use = "generate"
    engine: Engine

    @within_limit()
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
        from jaxinfer.loader.planning import plan_for

        prompts_and_stops(settings, plan := plan_for(settings, bundle))
        return plan.describe()


def model_type(bundle: Bundle) -> type[LoadedModel]:
    if (task := task_of(bundle)) is Task.POOL:
        from jaxinfer.loader.pooling_models import PoolingModel

        return PoolingModel
    if not task.is_speech:
        return TextModel
    from jaxinfer.loader.speech_models import ConformerModel, WhisperModel

    return WhisperModel if task.is_seq2seq else ConformerModel


@within_limit()
@despite_damage
def load_model(settings: Settings, *, compile_all: bool) -> LoadedModel:
    return model_type(open_model(settings.model))(settings, compile_all=compile_all)


def for_text(loaded: LoadedModel) -> TextModel:
    if not isinstance(loaded, TextModel):
        raise wrong_use(loaded.name, loaded.use, "generate")
    return loaded
