"""Refusing a model that is not the expected one, and settings that its task would ignore."""

import re
from pathlib import Path

from msgspec.structs import asdict

from jaxinfer.checkpoint import Bundle, shape_of
from jaxinfer.config import Settings
from jaxinfer.config.keys import changed
from jaxinfer.config.schema import Expect
from jaxinfer.errors import ConfigError, ModelError
from jaxinfer.models import Task, find_family

_NO_SPEECH = r"speech\..*"
_NO_SOURCE = r"adapters|engine\.max_adapter.*|speculative\.model|distributed\.parallel\.(pp|adp)"
_NO_TEXT = (
    r"model\.(chat_template|add_bos|reasoning_tags)"
    r"|generation\.(ignore_eos|stop_tokens|.*thinking.*|search\.num_return_sequences)"
)
_IGNORED = {
    Task.GENERATE: _NO_SPEECH,
    Task.SEQ2SEQ: rf"{_NO_SPEECH}|{_NO_SOURCE}|model\.chat_template",
    Task.SPEECH_SEQ2SEQ: (
        rf"{_NO_SOURCE}|{_NO_TEXT}|speech\.(max_symbols_per_step|chunk|.*_context)"
    ),
    Task.SPEECH_TRANSDUCE: (
        r"model\.(vision|audio|chat_template|add_bos|reasoning_tags)|adapters"
        r"|(context_cache|speculative|distributed|observability)\..*"
        r"|generation\.(?!sampling\.seed).*"
        r"|engine\.(max_context|kv_dtype|context_capacity|host_experts|batching|max_adapter.*)"
    ),
}


def task_of(bundle: Bundle) -> Task:
    if (task := find_family(bundle.info.family).task) is Task.DRAFT:
        raise ModelError(
            f"{bundle.info.name} drafts for another model: name it as speculative.model"
        )
    return task


def check_suits(settings: Settings, bundle: Bundle) -> None:
    task, name = task_of(bundle), bundle.info.name
    check_shape(bundle, settings.model.expect, settings.model.card)
    given = changed(settings)
    if settings.speculative.backend == "none":  # which any model can do
        given.remove("speculative.backend")
    if key := next((key for key in given if re.fullmatch(_IGNORED[task], key)), None):
        raise ConfigError(f"{key} is set, but {task.value} models such as {name} do without it")


def check_shape(bundle: Bundle, expected: Expect, card: Path | None) -> None:
    wanted = {name: value for name, value in asdict(expected).items() if value is not None}
    actual = shape_of(bundle) if wanted else {}
    if differences := [f"{n} is {actual[n]}, not {v}" for n, v in wanted.items() if actual[n] != v]:
        raise ModelError(
            f"{bundle.info.name} is not the model that {card or 'model.expect'} describes: "
            + "; ".join(differences)
        )
