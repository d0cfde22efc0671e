"""From settings to a plan."""

import logging
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.config import Settings
from jaxinfer.config.schema import Media
from jaxinfer.config.speculative import check_speculative, companion_source
from jaxinfer.distributed.compatibility import Loader
from jaxinfer.distributed.topology import topology_of
from jaxinfer.errors import ConfigError, ModelError
from jaxinfer.loader.sources import open_model, open_proposal_head
from jaxinfer.loader.stored_plans import stored
from jaxinfer.loader.validation import check_shape, check_suits, with_adapters
from jaxinfer.models.tower import MODALITIES
from jaxinfer.multimodal.media_loader import MediaLoader
from jaxinfer.multimodal.placeholders import Placeholders
from jaxinfer.ops.selection import Faults, select_backend
from jaxinfer.ops.store import device_bytes
from jaxinfer.platform.device import Device, find_device
from jaxinfer.quant import Floats
from jaxinfer.quant.tensor import total_bytes
from jaxinfer.runtime.encoders.conformer_plan import ConformerPlan, make_conformer_plan
from jaxinfer.runtime.plan import Plan
from jaxinfer.runtime.planner import make_plan
from jaxinfer.self_check.faults import find_faults, kernels_to_check
from jaxinfer.self_check.miniature import Subject
from jaxinfer.spec_decode.selection import (
    Opener,
    with_backend,
    with_drafter,
)
from jaxinfer.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_OPENER = Opener(open_model, open_proposal_head)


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
    check_suits(settings, bundle)
    settings = with_backend(settings, bundle, device)
    headroom = max(engine.memory_headroom, int((1 - engine.memory_share) * device.memory))
    engine, ranks = replace(engine, memory_headroom=headroom), topology_of(settings).ranks
    budgets = {s: settings.vision.memory_budget for s in MODALITIES if getattr(settings.model, s)}

    def without(faults: Faults) -> Plan:
        whole, drafting = with_drafter(bundle, settings, _OPENER)  # anew, as a plan shards it
        select = partial(select_backend, faults=faults)
        return make_plan(whole, engine, device, drafting, ranks, budgets, select)

    plan = without({})
    if settings.model.vision is None and bundle.info.vision:
        budgets["vision"] = settings.vision.memory_budget
        try:
            plan = _if_as_roomy(without({}), plan)
        except (ConfigError, ModelError) as error:
            log.warning("%s takes no pictures: %s", bundle.info.name, error)
            del budgets["vision"]
    names = kernels_to_check(plan.ops, device)
    faults = agree(find_faults(Subject.of(plan, engine, budgets), plan.ops, names, device))
    return without(faults) if faults else plan


def _if_as_roomy(seeing: Plan, blind: Plan) -> Plan:
    """A tower that nobody asked for must work, and must cost text nothing."""
    offloads = [
        total_bytes(its.weights.arrays) - device_bytes(its.weights) for its in (seeing, blind)
    ]
    if seeing.max_context < blind.max_context or offloads[0] > offloads[1]:
        raise ConfigError("its vision tower does not fit: set model.vision to make room for it")
    if tokenizer := seeing.bundle.tokenizer_json:
        towers = [(seeing.encoders.towers["vision"].network.config, 1)]
        Placeholders(MediaLoader(towers, Media(), 1), Tokenizer(tokenizer))
    return seeing


def open_checkpoints(settings: Settings) -> dict[str, Bundle]:
    """The model's and its drafter's, converted if need be."""
    check_shape(bundle := open_model(settings.model), settings.model.expect, settings.model.card)
    with_drafter(bundle, settings, _OPENER)
    companion = companion_source(settings)
    others = {"drafter's checkpoint": open_model(companion)} if companion.path else {}
    return {"checkpoint": bundle} | others


def rank_plan(settings: Settings, device: Device, agree: Callable[[Faults], Faults]) -> Plan:
    """A worker's, from the cache unless this rank or another has a faulty kernel."""
    if not device.is_present:  # node 0's, whose kernels go unchecked
        return plan_for(settings, None, device, agree)
    own: dict[str, str] = {}

    def note(faults: Faults) -> Faults:
        own.update(faults)
        return faults

    def make(settings: Settings, bundle: Bundle, device: Device) -> Plan:
        return plan_for(settings, bundle, device, note)

    plan = stored(make, settings, bundle := open_model(settings.model), device)
    faults = agree(own)
    return plan if faults == own else plan_for(settings, bundle, device, lambda _: faults)


LOADER = Loader(open_checkpoints, rank_plan)


def conformer_plan_for(
    settings: Settings, bundle: Bundle, device: Device | None = None
) -> ConformerPlan:
    check_suits(settings, bundle)
    device = device or find_device(settings.engine.device)
    plan = make_conformer_plan(bundle, settings, device)
    ops, tensors = plan.placement.ops, plan.placement.bundle.tensors.values()
    packed = {tensor.format for tensor in tensors if not isinstance(tensor.format, Floats)}
    if not packed or "matmul" not in kernels_to_check(ops, device):  # it uses no other
        return plan
    faults = find_faults(Subject.of_formats(packed), ops, ["matmul"], device)
    return make_conformer_plan(bundle, settings, device, faults) if faults else plan
