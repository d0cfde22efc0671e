"""Refusing a model that is not the expected one, and settings that its task would ignore."""

import re
from pathlib import Path

from msgspec.structs import asdict, replace

from jaxinfer.checkpoint.bundle import Bundle, shape_of
from jaxinfer.config import Settings
from jaxinfer.config.keys import changed
from jaxinfer.config.schema import MAX_ADAPTER_RANK, Engine, Expect
from jaxinfer.errors import ConfigError, ModelError
from jaxinfer.models.task import POOLING, Task, Use, pooling_use
from jaxinfer.platform import private_files
from jaxinfer.platform.fingerprint import source_digest
from jaxinfer.platform.storage import cache_folder, digest

_ADAPTER_RANK = 16
_NO_SPEECH = r"speech\..*"
_NO_SOURCE = r"adapters|engine\.max_adapter.*|speculative\.model|distributed\.parallel\.(pp|adp)"
_NO_TEXT = (
    r"model\.(chat_template|add_bos|reasoning_tags)"
    r"|generation\.(ignore_eos|stop_tokens|.*thinking.*|search\.num_return_sequences)"
)
_IGNORED = {
    Task.POOL: (
        rf"{_NO_SPEECH}|model\.(vision|audio|chat_template|add_bos|reasoning_tags)|adapters"
        r"|(context_cache|speculative|distributed|observability|generation)\..*"
        r"|engine\.(kv_dtype|context_capacity|host_experts|batching|max_adapter.*)"
    ),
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
    if (task := _task_of_family(bundle.info.family)) is Task.DRAFT:
        raise ModelError(
            f"{bundle.info.name} drafts for another model: name it as speculative.model"
        )
    return Task.POOL if POOLING in bundle.info.config else task


def _task_of_family(name: str) -> Task:
    """The cache keeps it, as asking the families would import them all, and Flax."""
    path = cache_folder("executables") / digest("task", name, source_digest())
    if stored := private_files.read(path):
        return Task(stored.decode())
    from jaxinfer.models.registry import find_family

    private_files.write(path, (task := find_family(name).task).value.encode())
    return task


def use_of(bundle: Bundle) -> Use:
    if (task := task_of(bundle)) is Task.POOL:
        return pooling_use(bundle.info.config.get(POOLING, {}).get("labels", ()))
    return "transcribe" if task.is_speech else "generate"


def is_ignored(key: str, task: Task) -> bool:
    return bool(re.fullmatch(_IGNORED[task] + r"|pooling\..*" * (task is not Task.POOL), key))


def check_suits(settings: Settings, bundle: Bundle) -> None:
    task, name = task_of(bundle), bundle.info.name
    check_shape(bundle, settings.model.expect, settings.model.card)
    given = changed(settings)
    if settings.speculative.backend == "none":  # which any model can do
        given.remove("speculative.backend")
    if settings.models:  # whose tasks may have a use for them
        return
    if key := next((key for key in given if is_ignored(key, task)), None):
        raise ConfigError(f"{key} is set, but {task.value} models such as {name} do without it")


def check_shape(bundle: Bundle, expected: Expect, card: Path | None) -> None:
    wanted = {name: value for name, value in asdict(expected).items() if value is not None}
    actual = shape_of(bundle) if wanted else {}
    if differences := [f"{n} is {actual[n]}, not {v}" for n, v in wanted.items() if actual[n] != v]:
        raise ModelError(
            f"{bundle.info.name} is not the model that {card or 'model.expect'} describes: "
            + "; ".join(differences)
        )


def with_adapters(settings: Settings) -> Engine:
    """What is automatic becomes just enough for the adapters that are configured."""
    engine, count = settings.engine, len(settings.adapters)
    if count > (slots := count if engine.max_adapters is None else engine.max_adapters):
        raise ConfigError(f"[adapters] has {count}, but engine.max_adapters is {slots}")
    highest = _ADAPTER_RANK
    if count:
        from jaxinfer.converters.peft import highest_rank

        highest = max(highest, *map(highest_rank, settings.adapters.values()))
    rank = engine.max_adapter_rank or min(highest, MAX_ADAPTER_RANK)
    return replace(engine, max_adapters=slots, max_adapter_rank=rank)
