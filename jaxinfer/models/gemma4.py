"""Gemma 4: each layer has an input of its own, and the last ones read the KV of earlier ones.
Some sizes have experts beside each MLP."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array
from msgspec import Meta

from jaxinfer.errors import ConfigError
from jaxinfer.layers.attention import Attention, rotate
from jaxinfer.layers.basic import Embedding, GatedMLP, Linear, RMSNorm, unit_rms
from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.experts import Experts, MoEConfig
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.ranks import Ranks
from jaxinfer.layers.rope import Angles
from jaxinfer.layers.sharding import Replicated
from jaxinfer.layers.weights import declare
from jaxinfer.models import gemma3, qwen3_moe
from jaxinfer.models.decoder import HeadDim, Size
from jaxinfer.models.family import Family
from jaxinfer.models.gemma3 import GEGLU
from jaxinfer.models.names import Names
from jaxinfer.ops import Input, Normed

Count = Annotated[int, Meta(ge=0, le=2**24)]


class Gemma4Config(gemma3.Gemma3Config, frozen=True, kw_only=True):
    global_head_dim: HeadDim
    num_global_key_value_heads: Size
    attention_k_eq_v: bool  # in global layers
    num_kv_shared_layers: Count
    use_double_wide_mlp: bool  # in those
    hidden_size_per_layer_input: Count
    pad_token_id: Count
    sees_pictures_whole: bool = False  # in the layers that have a window

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_attention_heads % self.num_global_key_value_heads:
            raise ValueError("num_attention_heads is no multiple of num_global_key_value_heads")
        if set(self.windows[: max(self.first_shared, 0)]) != set(self.windows):
            raise ValueError("num_kv_shared_layers leaves a kind of layer without a cache")

    @property
    def rope_width(self) -> int:
        return self.global_head_dim

    @property
    def first_shared(self) -> int:
        return len(self.windows) - self.num_kv_shared_layers


class GemmaAttention(Attention):
    """Values are normed too. Without `v_proj` they are the keys as projected, and without
    `k_proj` both are those of an earlier layer."""

    def remove(self, *parts: str) -> None:
        self.joined = tuple(name for name in self.joined if name not in parts)
        for name in parts:
            delattr(self, name)

    def __call__(self, x: Input, angles: Angles | None, step: ForwardContext) -> Array:
        assert angles
        assert self.q_norm
        q, *kv = (a.reshape(len(a), -1, self.cache.head_dim) for a in self.project(x, step))
        if kv:
            mixed = self._mix(x, [q, kv[0], unit_rms(kv[-1], self.q_norm.epsilon)], angles, step)
        else:
            (q,) = rotate([self.q_norm(q, step)], angles, step)
            mixed = step.attend_stored(self.cache, q, self.scale).reshape(len(q), -1)
        return self.o_proj(mixed, step)


class Router(Replicated):
    def __init__(self, c: Gemma4Config, mixture: MoEConfig) -> None:
        self.chosen, self.epsilon = mixture.chosen, c.rms_norm_eps
        self.proj = Linear(c.hidden, ("gates", mixture.experts))
        self.scale, self.per_expert_scale = declare(c.hidden), declare(self.proj.outputs)

    def __call__(self, x: Array, step: ForwardContext) -> tuple[Array, Array]:
        scores = self.proj(Normed(x, self.scale.get_value(), self.epsilon), step)
        ids, topk_weights = step.ops.route(
            scores * x.shape[1] ** -0.5, self.chosen, True, step.count
        )
        return ids, topk_weights * jnp.asarray(self.per_expert_scale.get_value())[ids]


class Layer(gemma3.Layer, Replicated):
    def __init__(self, c: Gemma4Config, attention: Attention, mlp: GatedMLP) -> None:
        super().__init__(c, attention, mlp)
        norm = partial(RMSNorm, c.hidden, c.rms_norm_eps)
        self.layer_scalar = declare(("gates", 1))
        self.has_experts = bool(c.mixture)
        if c.mixture:
            self.router, self.experts = Router(c, c.mixture), Experts(c.mixture, c.hidden, GEGLU)
            self.post_feedforward_layernorm_1 = norm()
            self.pre_feedforward_layernorm_2, self.post_feedforward_layernorm_2 = norm(), norm()
        if width := c.hidden_size_per_layer_input:
            self.per_layer_input_gate = Linear(c.hidden, ("features", width))
            self.per_layer_projection = Linear(("features", width), c.hidden)
            self.post_per_layer_input_norm = norm()

    def __call__(
        self, x: Array, angles: Angles, step: ForwardContext, own: Array | None = None
    ) -> Array:
        x = super().__call__(x, angles, step)
        if own is not None:
            gated = GEGLU(self.per_layer_input_gate(x, step), own)
            x += self.post_per_layer_input_norm(self.per_layer_projection(gated, step), step)
        return x * self.layer_scalar.get_value()

    def feed_forward(self, x: Array, step: ForwardContext) -> Array:
        dense = super().feed_forward(x, step)
        if not self.has_experts:
            return dense
        given = self.pre_feedforward_layernorm_2(x, step)
        routed = step.ranks.all_reduce(self.experts(given, *self.router(x, step), step))
        dense = self.post_feedforward_layernorm_1(dense, step)
        return dense + self.post_feedforward_layernorm_2(routed, step)


class Gemma4(gemma3.Gemma3, Replicated):
    config: Gemma4Config

    def __init__(self, config: Gemma4Config) -> None:
        super().__init__(config)
        if width := config.hidden_size_per_layer_input:
            every = "features", width * len(self.layers)
            self.embed_tokens_per_layer = Embedding(every, ("vocabulary", config.vocab_size))
            self.per_layer_model_projection = Linear(config.hidden, every)
            self.per_layer_projection_norm = RMSNorm(("features", width), config.rms_norm_eps)

    def layer(self, layer: int) -> Layer:
        c, attention = self.config, self.attention(layer, GemmaAttention, scale=1.0)
        if is_shared := layer >= c.first_shared:
            attention.remove("k_proj", "v_proj", "k_norm")
        elif c.attention_k_eq_v and not c.windows[layer]:
            attention.remove("v_proj")
        inner = "mlp", c.intermediate_size * (2 if is_shared and c.use_double_wide_mlp else 1)
        return Layer(c, attention, GatedMLP(c.hidden, inner, gating=GEGLU))

    def kv(self, layer: int) -> PagedKV:
        c, window = self.config, self.config.windows[layer]
        owner = max(n for n in range(min(layer + 1, c.first_shared)) if c.windows[n] == window)
        if window:
            return replace(super().kv(owner), sees_pictures_whole=c.sees_pictures_whole)
        return PagedKV(owner, c.num_global_key_value_heads, c.global_head_dim)

    @property
    def observable_layers(self) -> int:
        return self.config.first_shared

    def check(self, ranks: Ranks) -> None:
        if ranks.pp > 1 and self.config.num_kv_shared_layers:
            raise ConfigError("distributed.parallel.pp must be 1, as this model's layers share KV")

    def __call__(self, x: Array, positions: Array, step: ForwardContext) -> list[Array]:
        """The layers that keep nothing need only run for the tokens that are to have logits."""
        first, own = self.config.first_shared, self._own_inputs(x, step)
        outputs = step.through(self._bound(range(first), own, positions, step), x)
        if first == len(self.layers):
            return outputs
        indices, few = step.at_logits(len(x))
        own, positions = jax.tree.map(lambda each: each[indices], own), positions[:, indices]
        rest = self._bound(range(first, len(self.layers)), own, positions, few)
        later = few.through(rest, outputs[-1][indices])
        return outputs + [outputs[-1].at[indices].set(output, mode="drop") for output in later]

    def _bound(
        self, layers: range, own: list[Any], positions: Array, step: ForwardContext
    ) -> list[Any]:
        c = self.config
        far = c.rope.angles_in(step, positions[0], c.global_head_dim)
        near = c.window_rope.angles(positions[0], c.head_dim)
        return [
            partial(self.layers[n], angles=near if c.windows[n] else far, step=step, own=own[n])
            for n in layers
        ]

    def _own_inputs(self, x: Array, step: ForwardContext) -> list[Any]:
        """For each layer. An image or audio counts as padding in the table."""
        c, width = self.config, self.config.hidden_size_per_layer_input
        if not width:
            return [None] * len(self.layers)
        ids, shape = jnp.where(step.ids < 0, c.pad_token_id, step.ids), (len(x), -1, width)
        found = self.embed_tokens_per_layer.lookup(ids, step).reshape(shape) * width**0.5
        made = self.per_layer_model_projection(x, step).reshape(shape) * c.hidden_size**-0.5
        both = (found + self.per_layer_projection_norm(made, step)) * 2**-0.5
        return list(both.swapaxes(0, 1))


_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}
_KEPT = {"attention_k_eq_v": False, "num_kv_shared_layers": 0, "use_double_wide_mlp": False}
_KEPT |= {"hidden_size_per_layer_input": 256}


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    config = {"vocab_size": 262_144, "sliding_window": 512} | config
    if is_vision := config.get("use_bidirectional_attention") == "vision":
        del config["use_bidirectional_attention"]
    fields = gemma3.read_config(config | {"rope_parameters": None})
    fields["windows"][-1] = None
    fields |= {key: config.get(key, default) for key, default in _KEPT.items()}
    if (
        fields["hidden_size_per_layer_input"]
        and config.get("vocab_size_per_layer_input", 262_144) != config["vocab_size"]
    ):
        raise ValueError("vocab_size_per_layer_input differs from vocab_size")
    if config.get("enable_moe_block"):
        chosen = {"num_experts_per_tok": config["top_k_experts"], "norm_topk_prob": True}
        fields["mixture"] = qwen3_moe.read_mixture(config | chosen)
    ropes, (dim, heads) = config.get("rope_parameters") or _ROPES, _global_heads(config, fields)
    return fields | {
        "rope": ropes["full_attention"],
        "sees_pictures_whole": is_vision,
        "window_rope": ropes["sliding_attention"],
        "global_head_dim": dim,
        "num_global_key_value_heads": heads,
        "pad_token_id": config.get("pad_token_id") or 0,
    }


def _global_heads(config: dict[str, Any], fields: dict[str, Any]) -> tuple[Any, Any]:
    """Their size, and how many there are for keys. Newer files state them layer by layer."""
    dim, heads = fields["head_dim"], fields["num_key_value_heads"]
    if (stated := config.get("per_layer_config")) is None:
        fewer = fields["attention_k_eq_v"] and config.get("num_global_key_value_heads")
        return config.get("global_head_dim", 512), fewer or heads
    by_layer, kinds = {int(layer): its for layer, its in stated.items()}, dict[Any, Any]()
    for layer, window in enumerate(fields["windows"]):
        its = {"head_dim": dim, "num_key_value_heads": heads} | by_layer.get(layer, {})
        sizes = tuple(its.values())
        if len(sizes) > 2 or sizes != ((dim, heads) if window else kinds.setdefault(None, sizes)):
            raise ValueError(f"per_layer_config sets layer {layer} apart from others of its kind")
    return kinds[None]


def _spare(config: dict[str, Any]) -> str:
    """Published files have key and value weights for the layers that share them."""
    count = len(config["windows"])
    shared = "|".join(map(str, range(count - config["num_kv_shared_layers"], count)))
    return rf"(\.layers|^blk)\.({shared})\.(self_attn\.[kv]_|attn_[kv])"


GGUF_NAMES: Names = qwen3_moe.GGUF_NAMES.extended(
    {
        **gemma3.GGUF_NAMES.modules,
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
    }
).in_layers(
    "blk.{}.",
    {
        **{f"experts.{x}_proj": f"ffn_{x}_exps" for x in qwen3_moe.MAPS},
        **{f"post_feedforward_layernorm_{n}": f"post_ffw_norm_{n}" for n in (1, 2)},
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "layer_scalar": "layer_output_scale.weight",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
    },
)

FAMILY: Family = Family(
    "gemma4",
    Gemma4Config,
    Gemma4,
    read_config,
    qwen3_moe.SAFETENSORS_NAMES.extended({}, has_experts_apart=False),
    GGUF_NAMES,
    aliases=("gemma4_text",),
    tower="gemma4 vision",
    audio_tower="gemma4 audio",
    spare=_spare,
    fixed={"is_causal": True},
)
