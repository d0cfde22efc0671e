"""DFlash and DFlash2: a few Qwen3 layers that draft a block of tokens for another model at once.

They have no embeddings or head of their own. Their context is the other model's hidden states.
"""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array
from msgspec import Meta, Struct

from jaxinfer.layers.basic import Axis, Embedding, GatedMLP, Linear, RMSNorm
from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.rope import Angles
from jaxinfer.layers.sharding import Replicated
from jaxinfer.layers.weights import declare
from jaxinfer.models import qwen3
from jaxinfer.models.config_json import layer_windows
from jaxinfer.models.decoder import DecoderConfig, DecoderLayer, DecoderStack, Size
from jaxinfer.models.family import Family
from jaxinfer.models.names import Names
from jaxinfer.models.task import Task

Index = Annotated[int, Meta(ge=0)]
_LONGEST_BLOCK = 16


class DFlash2Config(Struct, frozen=True):
    """What DFlash2 adds."""

    conv_kernel_size: Annotated[int, Meta(ge=1, le=_LONGEST_BLOCK)]
    conv_group_size: Size
    selector_rank: Size
    selector_top_k: Annotated[int, Meta(ge=1, le=256)]


class DFlashConfig(DecoderConfig, frozen=True, kw_only=True):
    target_layer_ids: Annotated[tuple[Index, ...], Meta(min_length=1, max_length=1024)]
    num_target_layers: Size | None
    mask_token_id: Index
    block_size: Annotated[int, Meta(ge=2)]
    input_embedding_scale: float
    causal: tuple[bool, ...]  # for each layer
    second: DFlash2Config | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(window and window < _LONGEST_BLOCK for window in self.windows):
            raise ValueError(f"sliding_window must be at least {_LONGEST_BLOCK}")
        if self.second and self.hidden_size % self.second.conv_group_size:
            raise ValueError("hidden_size is no multiple of conv_group_size")


class DynamicConvolution(Replicated):
    """Along a block, before a branch and after it, with taps that depend on the branch's input."""

    def __init__(self, hidden: Axis, config: DFlash2Config) -> None:
        self.taps, self.group = config.conv_kernel_size, config.conv_group_size
        self.base_kernel = declare(("kernel", 2 * self.taps * hidden[1]))
        self.kernel_projection = Linear(hidden, ("gates", 2 * self.taps * hidden[1] // self.group))

    def kernels(self, x: Array, step: ForwardContext) -> Array:
        """[2, tokens, taps, hidden]"""
        changes = self.kernel_projection(x, step).reshape(len(x), 2, self.taps, -1)
        base = jnp.asarray(self.base_kernel.get_value()).reshape(2, self.taps, -1)
        return (base + changes.repeat(self.group, axis=-1)).swapaxes(0, 1)


def _convolve(x: Array, kernel: Array, step: ForwardContext) -> Array:
    offsets, taps = step.offsets(len(x))[:, None], range(kernel.shape[1])
    earlier = jnp.stack([jnp.where(offsets >= t, jnp.roll(x, t, axis=0), 0) for t in taps], axis=1)
    return (kernel * earlier).sum(axis=1)


class DFlash2Layer(DecoderLayer):
    def __init__(self, config: DecoderConfig, mixer: Any, mlp: Any, second: DFlash2Config) -> None:
        super().__init__(config, mixer, mlp)
        self.attention_conv = DynamicConvolution(config.hidden, second)
        self.mlp_conv = DynamicConvolution(config.hidden, second)

    def __call__(self, x: Array, angles: Angles, step: ForwardContext) -> Array:
        mixer = partial(self.self_attn, angles=angles)
        for norm, convolution, branch in [
            (self.input_layernorm, self.attention_conv, mixer),
            (self.post_attention_layernorm, self.mlp_conv, self.mlp),
        ]:
            before, after = convolution.kernels(normed := norm(x, step), step)
            changed = step.ranks.all_reduce(branch(_convolve(normed, before, step), step=step))
            x = x + _convolve(changed, after, step)
        return x


class Selector(Replicated):
    """Rates how well a candidate follows the token before it."""

    def __init__(self, hidden: Axis, vocabulary: int, config: DFlash2Config) -> None:
        rank, self.candidates = ("rank", config.selector_rank), config.selector_top_k
        self.hidden_projection = Linear(hidden, rank)
        self.predecessor_codebook = Embedding(rank, ("vocabulary", vocabulary))
        self.successor_codebook = Embedding(rank, ("vocabulary", vocabulary))

    def __call__(
        self, hidden: Array, previous: Array, candidates: Array, step: ForwardContext
    ) -> Array:
        """From ids [tokens, candidates] to a score for each pair of a previous and a next one."""
        each = replace(step, count=step.count * candidates.shape[1])
        before, after = (
            table.lookup(ids.ravel(), each).reshape(*ids.shape, -1)
            for table, ids in [
                (self.predecessor_codebook, previous),
                (self.successor_codebook, candidates),
            ]
        )
        before *= self.hidden_projection(hidden, step)[:, None]
        return jnp.einsum("tpr,tcr->tpc", before, after, precision="highest")


class DFlash(DecoderStack, Replicated):
    config: DFlashConfig

    def __init__(self, config: DFlashConfig) -> None:
        super().__init__(config)
        hidden, second = config.hidden, config.second
        self.fc = Linear(("features", len(config.target_layer_ids) * hidden[1]), hidden)
        self.hidden_norm = RMSNorm(hidden, config.rms_norm_eps)
        self.candidate_selector = Selector(hidden, config.vocab_size, second) if second else None

    def layer(self, layer: int) -> Any:
        c = self.config
        parts = c, self.mixer(layer), GatedMLP(c.hidden, ("mlp", c.intermediate_size))
        return DFlash2Layer(*parts, c.second) if c.second else DecoderLayer(*parts)

    def kv(self, layer: int) -> PagedKV:
        return replace(super().kv(layer), causal=self.config.causal[layer])

    def store_kv(self, context: Array, positions: Array, step: ForwardContext) -> None:
        angles = self.angles(self.config.rope, positions, step)
        for layer in self.layers:
            layer.self_attn.store_kv(context, angles, step)


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    """As in its authors' code, a layer with a window is causal unless `is_causal` says not."""
    own = config | config["dflash_config"]
    for key in ("output_multiplier", "attention_value_scale", "final_logit_softcapping", "use_swa"):
        if own.get(key) and (own[key] is True or own[key] != 1):
            raise ValueError(f"{key} is not supported")
    fields = qwen3.read_config(config)
    windows = layer_windows(config, config.get("sliding_window"), first=len(fields["windows"]))
    is_causal = own.get("is_causal", own.get("causal"))
    return fields | {
        "windows": windows,
        "causal": [bool(window) if is_causal is None else is_causal for window in windows],
        "target_layer_ids": own["target_layer_ids"],
        "num_target_layers": own.get("num_target_layers"),
        "mask_token_id": own["mask_token_id"],
        "block_size": own.get("block_size", _LONGEST_BLOCK),
        "input_embedding_scale": own.get("input_embedding_scale", 1.0),
        "second": {key: own[key] for key in DFlash2Config.__struct_fields__}
        if own.get("selector_rank")
        else None,
    }


NAMES: Names = Names(
    {},
    unused=r"^(embed_tokens|lm_head)\.",  # copies of the other model's
    joined={"_codebook": ("_codebook.weight",)},
)
FAMILY: Family = Family(
    "dflash",
    DFlashConfig,
    DFlash,
    read_config,
    NAMES,
    NAMES,
    task=Task.DRAFT,
    fixed={"per_layer_config": {}},
)
