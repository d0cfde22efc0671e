"""From settings to a plan."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from jaxinfer.checkpoint import Bundle
from jaxinfer.cluster.topology import topology_of
from jaxinfer.config import Settings
from jaxinfer.config.schema import MAX_ADAPTER_RANK, Engine
from jaxinfer.converters.peft import highest_rank
from jaxinfer.device import Device, find_device
from jaxinfer.errors import ConfigError, ModelError
from jaxinfer.models import dflash, find_family, parakeet
from jaxinfer.models.encoder_decoder import EncoderDecoderConfig
from jaxinfer.models.tower import SENSES
from jaxinfer.ops.selection import Faults, select_backend
from jaxinfer.quant import Floats
from jaxinfer.runtime.encoders.conformer_plan import AcousticPlan, make_acoustic_plan
from jaxinfer.runtime.plan import Plan
from jaxinfer.runtime.planner import make_plan
from jaxinfer.self_check.faults import find_faults, kernels_to_check
from jaxinfer.self_check.miniature import Subject
from jaxinfer.sources import open_model
from jaxinfer.spec_decode.selection import check_reach, check_speculative, with_drafter
from jaxinfer.suitability import check_shape, check_suits

_ADAPTER_RANK = 16


def plan_for(
    settings: Settings,
    bundle: Bundle | None = None,
    device: Device | None = None,
    agree: Callable[[Faults], Faults] = dict,
) -> Plan:
    """With the kernels that pass their check. `agree` adds the faults that other ranks found."""
    check_speculative(settings.speculative)
    engine, device = with_adapters(settings), device or find_device(settings.engine.device)
    bundle = bundle or open_model(settings.model)
    if bundle.info.family == dflash.FAMILY.name:
        raise ModelError(
            f"{bundle.info.name} drafts for another model: name it as speculative.model"
        )
    check_shape(bundle, settings.model.expect, settings.model.card)
    check_suits(settings, _kind_of(bundle), bundle.info.name)
    headroom = max(engine.memory_headroom, int((1 - engine.memory_share) * device.memory))
    engine, ranks = replace(engine, memory_headroom=headroom), topology_of(settings).ranks
    budgets = {s: settings.vision.memory_budget for s in SENSES if getattr(settings.model, s)}

    def without(faults: Faults) -> Plan:
        whole, drafting = with_drafter(bundle, settings)  # anew, as a plan divides its drafter
        select = partial(select_backend, faults=faults)
        return make_plan(whole, engine, device, drafting, ranks, budgets, select)

    check_reach(plan := without({}))
    names = kernels_to_check(plan.ops, device)
    faults = agree(find_faults(Subject.of(plan, engine, budgets), plan.ops, names, device))
    return without(faults) if faults else plan


def is_acoustic(bundle: Bundle) -> bool:
    return find_family(bundle.info.family) in parakeet.FAMILIES


def acoustic_plan_for(
    settings: Settings, bundle: Bundle, device: Device | None = None
) -> AcousticPlan:
    check_shape(bundle, settings.model.expect, settings.model.card)
    check_suits(settings, _kind_of(bundle), bundle.info.name)
    device = device or find_device(settings.engine.device)
    plan = make_acoustic_plan(bundle, settings, device)
    ops, tensors = plan.placement.ops, plan.placement.bundle.tensors.values()
    packed = {tensor.format for tensor in tensors if not isinstance(tensor.format, Floats)}
    if not packed or "matmul" not in kernels_to_check(ops, device):  # it uses no other
        return plan
    faults = find_faults(Subject.of_formats(packed), ops, ["matmul"], device)
    return make_acoustic_plan(bundle, settings, device, faults) if faults else plan


def _kind_of(bundle: Bundle) -> str:
    family = find_family(bundle.info.family)
    if family.hears:
        return "CTC or transducer" if is_acoustic(bundle) else "Whisper"
    return "encoder-decoder" if issubclass(family.config_type, EncoderDecoderConfig) else "text"


def with_adapters(settings: Settings) -> Engine:
    """What is automatic becomes just enough for the adapters that are configured."""
    engine, count = settings.engine, len(settings.adapters)
    if count > (slots := count if engine.max_adapters is None else engine.max_adapters):
        raise ConfigError(f"[adapters] has {count}, but engine.max_adapters is {slots}")
    highest = max([_ADAPTER_RANK, *map(highest_rank, settings.adapters.values())])
    rank = engine.max_adapter_rank or min(highest, MAX_ADAPTER_RANK)
    return replace(engine, max_adapters=slots, max_adapter_rank=rank)
