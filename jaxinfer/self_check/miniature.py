"""A model cut down to one layer of each of its kinds, with random weights in its own formats."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from msgspec import structs

from jaxinfer.checkpoint.bundle import Bundle, ModelInfo, TensorInfo
from jaxinfer.checkpoint.layout import TABLES
from jaxinfer.config.schema import Engine
from jaxinfer.converters.matching import family_and_config
from jaxinfer.converters.random_weights import with_random_values
from jaxinfer.layers.weights import declared_weights, modules
from jaxinfer.models.family import REORDERED
from jaxinfer.models.registry import find_family
from jaxinfer.models.tower import Modality
from jaxinfer.ops import Backend
from jaxinfer.platform.device import Device
from jaxinfer.quant import Floats, Format, Tensor
from jaxinfer.quant.pieces import divisible, take
from jaxinfer.runtime.encoders.towers import build_tower
from jaxinfer.runtime.plan import Plan
from jaxinfer.runtime.planner import make_plan
from jaxinfer.spec_decode.drafters.drafter import Drafter
from jaxinfer.spec_decode.drafting import DRAFTER, Drafting, drafting_of

Config = dict[str, Any]

ROWS, STEP_TOKENS, CONTEXT = 16, 512, 1088
LENGTHS = [CONTEXT] + [64] * (ROWS - 1)  # the most of each row
WEIGHT_BYTES = 512 * 2**20
_WINDOW = 200  # so that the context outgrows it
_TABLE_ROWS = 61  # of each n-gram head
_NETWORK = f"{DRAFTER}network."
_FLOATS = Floats("bfloat16")
_BY_LAYER = ("windows", "attends", "causal", "rotates", "kinds")
_VOCABULARY = 4096
_BLOCK = 256  # columns, of which a row in any format may be a multiple
# The sizes that may be halved to fit, in order, and the least of each. Others stay the model's own.
_LEAST = {"size": 256, "intermediate_size": 2048, "shared_size": 256, "experts": 0}
_LEAST |= {"hidden_size": 1024}
_TOWER = {"depth": 2, "num_hidden_layers": 2, "num_blocks": 1}


class _Parts(NamedTuple):
    bundle: Bundle
    drafter: Drafter | None

    @property
    def bytes(self) -> int:
        return sum(tensor.bytes for tensor in self.bundle.tensors.values())


@dataclass(frozen=True)
class Subject:
    """All that a miniature follows from. It pickles, and its `repr` identifies it."""

    info: ModelInfo
    tensors: Mapping[str, TensorInfo]
    engine: Engine = field(default_factory=Engine)
    budgets: Mapping[Modality, int] = field(default_factory=dict)
    draft_tokens: int = 0
    drafter: type[Drafter] | None = None
    companion: tuple[str, Config] | None = None

    @staticmethod
    def of(plan: Plan, engine: Engine, budgets: Mapping[Modality, int]) -> "Subject":
        whole, drafting = plan.bundle.info, drafting_of(plan.speculation)
        towers = {modality: getattr(whole, modality) for modality in budgets}
        info = ModelInfo("the miniature", whole.family, whole.config, **towers)
        engine = Engine(kv_dtype=engine.kv_dtype, cuda_graph=engine.cuda_graph)
        kind = type(drafting.drafter) if drafting.drafter else None
        return Subject(
            info, plan.bundle.tensors, engine, budgets, drafting.tokens, kind, drafting.companion
        )

    @staticmethod
    def of_formats(formats: Collection[Format]) -> "Subject":
        """For a network that only multiplies: a decoder with an MLP in each of its formats."""
        sizes = {"vocab_size": 4096, "hidden_size": 1024, "intermediate_size": 4096}
        sizes |= {"num_hidden_layers": len(formats), "num_attention_heads": 8}
        family, config = family_and_config({"model_type": "llama", **sizes})
        tensors = {
            f"layers.{layer}.mlp.{name}_proj.weight": TensorInfo(format, (0, 0))
            for layer, format in enumerate(sorted(formats, key=repr))
            for name in ("gate", "up", "down")
        }
        return Subject(ModelInfo("the miniature", family.name, config), tensors)

    def plan(self, device: Device, ops: Backend, *, fp8_inputs: bool = False) -> Plan:
        """For one rank, with a pool for one long request and `ROWS` short ones."""
        bundle, drafter = self._fitting()
        model = (family := find_family(bundle.info.family)).build(bundle.info.config)
        is_short = family.task.is_seq2seq or model.trained_context < CONTEXT
        engine = structs.replace(
            self.engine,
            max_concurrency=ROWS,
            prefill_chunk=STEP_TOKENS,
            max_context=model.trained_context if is_short else CONTEXT,
            activations="auto" if fp8_inputs else "16-bit",
        )
        # A plan's estimate of its workspace is generous. The allocator keeps to the real limit.
        roomy = replace(device, memory=2**40)
        drafting = Drafting(self.draft_tokens, drafter, self.companion)
        plan = make_plan(
            bundle, engine, roomy, drafting, budgets=self.budgets, select=lambda *_: ops
        )
        spans = (group.pages(0, n) for group in plan.kv.layout.groups for n in LENGTHS)
        blocks = sum(map(len, spans)) + (its.pages if (its := plan.encoders.source) else 0)
        return replace(plan, kv=replace(plan.kv, blocks=blocks))

    def _fitting(self) -> _Parts:
        """Halves one size after another, until the weights fit or all are at their least."""
        if "windows" not in self.info.config:  # GPT-2 and the encoder-decoders fit as they are
            return self._parts({})
        config = self.info.config | (mixture := self.info.config.get("mixture") or {})
        most = {"vocab_size": _VOCABULARY}
        parts = self._parts(most)
        for key, least in (_LEAST | {"experts": 2 * mixture.get("chosen", 0)}).items():
            size, block = config.get(key, 0), 1 if key == "experts" else _BLOCK
            while parts.bytes > WEIGHT_BYTES and size > least:
                most[key] = size = max(least, size // (2 * block) * block)
                parts = self._parts(most)
        return parts

    def _parts(self, most: Mapping[str, int]) -> _Parts:
        kept = {"": _kinds(self.info.config, self.tensors, "")}
        config = _cut(self.info.config, kept[""], most)
        towers = {
            modality: _shallow(getattr(self.info, modality), config) for modality in self.budgets
        }
        info = structs.replace(self.info, config=config, **towers)
        model, drafter = find_family(info.family).build(info.config), None
        networks: dict[str, nnx.Module] = {f"{s}.": build_tower(info, s) for s in self.budgets}
        if self.drafter and self.companion:
            family, its = self.companion
            kept[_NETWORK] = _kinds(its, self.tensors, _NETWORK)
            drafter = self.drafter(find_family(family).build(_cut(its, kept[_NETWORK], most)))
        elif self.drafter:
            drafter = self.drafter(model.predictor())
        networks |= {"": model} | ({DRAFTER: drafter} if drafter else {})

        tensors = {f"{TABLES}{its.layer}.0": TensorInfo(_FLOATS, its.shape) for its in model.ngrams}
        gains = {}
        for prefix, network in networks.items():
            for name, module in modules(network, prefix):
                if norm := getattr(module, "q_norm", None):  # unscaled scores magnify rounding
                    (dim,) = declared_weights(norm)["weight"].shape
                    gains[f"{name}.q_norm.weight"] = dim**-0.5 / getattr(module, "scale", 1)
            for name, weight in declared_weights(network, prefix).items():
                own = self.tensors.get(_former(name, kept), TensorInfo(_FLOATS, weight.shape))
                is_cut = own.shape[1:] != weight.shape[1:]
                tensors[name] = TensorInfo(
                    divisible(own.format) if is_cut else own.format, weight.shape
                )
        return _Parts(_uneven(with_random_values(info, tensors), gains), drafter)


def _kinds(config: Config, tensors: Mapping[str, TensorInfo], prefix: str) -> list[int]:
    """The layers that are the first with their structure, or with one of their formats."""
    kept, seen = [], set[Any]()
    for layer in range(config.get("num_hidden_layers") or len(config["windows"])):
        start = f"{prefix}layers.{layer}."
        own = {n.removeprefix(start): t for n, t in tensors.items() if n.startswith(start)}
        shapes = frozenset((n, t.shape) for n, t in own.items() if not n.endswith(".order"))
        traits: set[Any] = {(shapes, *(config[key][layer] for key in _BY_LAYER if key in config))}
        traits |= {(t.format, ".experts." in name) for name, t in own.items()}
        if traits - seen:
            kept.append(layer)
            seen |= traits
    return kept


def _former(name: str, kept: Mapping[str, list[int]]) -> str:
    for prefix, layers in kept.items():
        if found := re.fullmatch(rf"{re.escape(prefix)}layers\.(\d+)(\..*)", name):
            return f"{prefix}layers.{layers[int(found[1])]}{found[2]}"
    return name


def _cut(config: Config, kept: list[int], most: Mapping[str, int]) -> Config:
    """The config of those layers alone, within those sizes."""

    def capped(fields: Config) -> Config:
        return fields | {key: min(fields[key], size) for key, size in most.items() if key in fields}

    new = {key: [config[key][layer] for layer in kept] for key in _BY_LAYER if key in config}
    new["windows"] = [window and min(window, _WINDOW) for window in new.get("windows", ())]
    first_shared = len(config.get("windows", ())) - config.get("num_kv_shared_layers", 0)
    tables = (table for table in config.get("ngrams", ()) if table["layer"] in kept)
    changes: Config = new | {
        "num_hidden_layers": len(kept),
        "mixture": capped(config["mixture"]) if config.get("mixture") else None,
        "dense_layers": [n for n, at in enumerate(kept) if at in config.get("dense_layers", ())],
        "num_kv_shared_layers": sum(layer >= first_shared for layer in kept),
        "ngrams": [_small_table(table, kept.index(table["layer"])) for table in tables],
        "encoder_layers": 1,
        "alignment_heads": [(0, 0)],
        "target_layer_ids": [0],
        "mask_token_id": 0,
        "pad_token_id": 0,
    }
    return {key: changes.get(key, its) for key, its in capped(config).items() if key != REORDERED}


def _small_table(table: Config, layer: int) -> Config:
    heads = len(table["sizes"])
    return table | {"layer": layer, "sizes": [_TABLE_ROWS] * heads, "offsets": [0] * heads}


def _shallow(tower: Config, model: Config) -> Config:
    """Two blocks, of which only the second sees the whole picture if the others have windows."""
    changes: Config = {key: min(tower[key], most) for key, most in _TOWER.items() if key in tower}
    changes |= {"feature_layer": -1, "out_hidden_size": model["hidden_size"]}
    changes["fullatt_block_indexes"] = [changes.get("depth", 1) - 1]
    changes["deepstack_visual_indexes"] = [0][: len(tower.get("deepstack_visual_indexes", ()))]
    return {key: changes.get(key, value) for key, value in tower.items()}


def _uneven(bundle: Bundle, gains: Mapping[str, float]) -> Bundle:
    """A norm or a convolution whose weights were all alike would hide a mistake in their order."""

    def varied(name: str, tensor: Tensor) -> Tensor:
        if len(tensor.shape) > 1:
            return tensor
        factors = np.random.default_rng(list(name.encode())).uniform(0.5, 1.5, tensor.shape)
        return Tensor.of_floats(tensor.decode() * factors.astype(np.float32) * gains.get(name, 1))

    return replace(
        bundle,
        read_tensors=lambda: ((n, varied(n, t)) for n, t in bundle.read_tensors()),
        cutter=lambda name, piece: take(varied(name, bundle.read_whole(name)), piece),
    )
