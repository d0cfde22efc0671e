"""From settings to a loaded model of the right kind."""

import logging

from jaxinfer.assembly import acoustic_plan_for, is_acoustic
from jaxinfer.config import Settings
from jaxinfer.conversions import despite_damage
from jaxinfer.errors import RequestError
from jaxinfer.listeners import AcousticListener, WhisperListener
from jaxinfer.loaded import Loaded
from jaxinfer.models import find_family
from jaxinfer.pipeline import Pipeline
from jaxinfer.sources import open_model
from jaxinfer.spec_decode.selection import check_speculative

log = logging.getLogger(__name__)


@despite_damage
def load_model(settings: Settings, *, compile_all: bool) -> Loaded:
    check_speculative(settings.speculative)  # before any download
    bundle = open_model(settings.model)
    if is_acoustic(bundle):
        log.info("%s", (plan := acoustic_plan_for(settings, bundle)).describe())
        return AcousticListener(settings, bundle, plan, compile_all=compile_all)
    if find_family(bundle.info.family).hears:
        return WhisperListener(settings, bundle, compile_all=compile_all)
    return Pipeline(settings, compile_all=compile_all)


def for_text(loaded: Loaded) -> Pipeline:
    if not isinstance(loaded, Pipeline):
        raise RequestError(f"{loaded.name} is a speech model, so it only transcribes")
    return loaded
