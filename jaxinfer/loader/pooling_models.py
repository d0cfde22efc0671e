"""A loaded model that embeds, reranks or classifies."""

import logging
from functools import cached_property

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.config import Settings
from jaxinfer.loader.models import LoadedModel
from jaxinfer.loader.sources import open_model
from jaxinfer.loader.stored_plans import stored
from jaxinfer.loader.validation import check_suits
from jaxinfer.models.task import Use
from jaxinfer.platform.device import Device, find_device
from jaxinfer.pooling.engine import PoolingEngine
from jaxinfer.pooling.processor import PoolingProcessor
from jaxinfer.pooling.texts import TextEncoder
from jaxinfer.runtime.encoders.pooling import PoolingPlan, PoolingRunner, make_pooling_plan
from jaxinfer.self_check.faults import find_faults, kernels_to_check
from jaxinfer.self_check.miniature import Subject
from jaxinfer.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_REQUESTS = 64  # that share steps


class PoolingModel(LoadedModel):
    def __init__(self, settings: Settings, *, compile_all: bool) -> None:
        self._bundle = bundle = open_model(settings.model)
        self.settings, self.name = settings, bundle.info.name
        plan = stored(pooling_plan_for, settings, bundle, find_device(settings.engine.device))
        self.description = plan.describe()
        self.max_concurrency = settings.engine.max_concurrency or _REQUESTS
        log.info("%s", self.description)
        encoder, runner = TextEncoder(bundle, plan.pooling, plan.max_context), PoolingRunner(plan)
        if compile_all:
            runner.prepare()
        self.engine = engine = PoolingEngine(runner.load())
        with self._starting(engine.close):
            self._pooler = PoolingProcessor(engine, encoder, settings.pooling)
            self.use = self._pooler.use

    @staticmethod
    def describe(settings: Settings, bundle: Bundle) -> str:
        plan = pooling_plan_for(settings, bundle, find_device(settings.engine.device))
        TextEncoder(bundle, plan.pooling, plan.max_context)
        return plan.describe()

    @staticmethod
    def within(settings: Settings, bundle: Bundle, budget: int) -> tuple[Settings, int]:
        plan = stored(pooling_plan_for, settings, bundle, find_device(settings.engine.device))
        return settings, plan.placement.weight_bytes + plan.workspace

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._bundle.tokenizer_json or "")

    def pooler(self, use: Use) -> PoolingProcessor:
        return self._pooler


def pooling_plan_for(settings: Settings, bundle: Bundle, device: Device) -> PoolingPlan:
    """Its kernels are checked in a small decoder, with weights of the same formats."""
    check_suits(settings, bundle)
    plan = make_pooling_plan(bundle, settings, device)
    ops, tensors = plan.placement.ops, plan.placement.bundle.tensors.values()
    if not (names := kernels_to_check(ops, device)):
        return plan
    subject = Subject.of_formats({tensor.format for tensor in tensors if tensor.shape[1:]})
    faults = find_faults(subject, ops, names, device)
    return make_pooling_plan(bundle, settings, device, faults) if faults else plan
