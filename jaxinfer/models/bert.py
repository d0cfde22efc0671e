"""BERT, with each norm after its sum, and its kin: RoBERTa, DistilBERT, MPNet and Nomic BERT."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, cast

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from msgspec import Meta
from numpy.typing import NDArray

from jaxinfer.layers.basic import Embedding
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.rope import Angles, Rope
from jaxinfer.layers.sharding import Replicated
from jaxinfer.layers.texts_context import TextsContext
from jaxinfer.layers.weights import declare
from jaxinfer.models.config_json import rope_parameters
from jaxinfer.models.family import Family, Network
from jaxinfer.models.names import Names
from jaxinfer.models.task import Task
from jaxinfer.models.text_encoder import FIXED, EncoderConfig, FeedForward, sizes

Config = dict[str, Any]
Count = Annotated[int, Meta(ge=0, le=2**16)]

_BUCKETS, _FARTHEST = 32, 128  # of MPNet's distances


class BertConfig(EncoderConfig, frozen=True):
    type_vocab_size: Count = 0
    first_position: Count = 0  # in its table
    rope: Rope | None = None  # in place of that table
    has_position_bias: bool = False


class Layer(nnx.Module):
    def __init__(self, c: BertConfig) -> None:
        self.self_attn, self.attention_norm = c.attention(), c.norm()
        self.mlp, self.mlp_norm = FeedForward(c), c.norm()

    def __call__(self, x: Array, angles: Angles | None, step: ForwardContext) -> Array:
        x = self.attention_norm.of_sum([x, self.self_attn(x, angles, step)], step)
        return self.mlp_norm.of_sum([x, self.mlp(x, step)], step)


class Bert(Network, Replicated):
    def __init__(self, c: BertConfig) -> None:
        self.config, self.trained_context = c, c.max_position_embeddings
        rows = c.max_position_embeddings + c.first_position
        self.embed_tokens = Embedding(c.hidden, ("vocabulary", c.vocab_size))
        self.segments = (
            Embedding(c.hidden, ("positions", c.type_vocab_size)) if c.type_vocab_size else None
        )
        self.positions = None if c.rope else Embedding(c.hidden, ("positions", rows))
        self.embedding_norm = c.norm()
        self.layers = nnx.List([Layer(c) for _ in range(c.num_hidden_layers)])
        self.position_bias = (
            declare(("kernel", _BUCKETS * c.num_attention_heads)) if c.has_position_bias else None
        )

    def token_states(
        self, ids: Array, positions: Array, segments: Array, step: ForwardContext
    ) -> Array:
        c = self.config
        segments = segments if c.type_vocab_size > 1 else 0 * segments
        looked_up = [(self.embed_tokens, ids), (self.segments, segments)]
        looked_up.append((self.positions, positions + c.first_position))
        x = self.embedding_norm.of_sum([t.lookup(rows, step) for t, rows in looked_up if t], step)
        angles = c.rope.angles(positions, c.head_dim) if c.rope else None
        if self.position_bias is not None:
            by_bucket = jnp.asarray(self.position_bias.get_value()).reshape(_BUCKETS, -1)
            step = replace(
                texts := cast(TextsContext, step), bias=by_bucket[_buckets(texts.reach)].T
            )
        for layer in self.layers:
            x = layer(x, angles, step)
        return x


def _buckets(reach: int) -> NDArray[np.int64]:
    """Of each distance to a key: its own if it is near, and otherwise by its logarithm."""
    distances, half = np.arange(-reach, reach), _BUCKETS // 2
    size, near = np.abs(distances), half // 2
    ratio = np.log(np.maximum(size, near).astype(np.float32) / near) / np.float32(
        np.log(_FARTHEST / near)
    )
    far = np.minimum(near + (ratio * (half - near)).astype(int), half - 1)
    return half * (distances > 0) + np.where(size < near, size, far)


def _read_bert(config: Config) -> Config:
    return sizes(config, type_vocab_size=2)


def _read_roberta(config: Config, **defaults: Any) -> Config:
    """Its positions count on from the padding token's id."""
    fields, first = sizes(config, **defaults), config.get("pad_token_id", 1) + 1
    usable = fields["max_position_embeddings"] - first
    return fields | {"first_position": first, "max_position_embeddings": usable}


def _read_mpnet(config: Config) -> Config:
    if config.get("relative_attention_num_buckets", _BUCKETS) != _BUCKETS:
        raise ValueError(f"relative_attention_num_buckets must be {_BUCKETS}")
    fields = _read_roberta(config | {"pad_token_id": 1}, vocab_size=30527)
    return fields | {"has_position_bias": True}


def _read_distilbert(config: Config) -> Config:
    ours = {"dim": "hidden_size", "hidden_dim": "intermediate_size", "activation": "hidden_act"}
    ours |= {"n_layers": "num_hidden_layers", "n_heads": "num_attention_heads"}
    named = {ours.get(key, key): value for key, value in config.items()}
    return sizes(named, num_hidden_layers=6) | {"layer_norm_eps": 1e-12}


_NOMIC_FIXED = dict.fromkeys(["prenorm", "causal", "parallel_block", "use_rms_norm"], False)
_NOMIC_FIXED |= dict.fromkeys(["qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"], False)
_NOMIC_FIXED |= dict.fromkeys(["rotary_emb_interleaved", "moe_every_n_layers"], False)


def _read_nomic(config: Config) -> Config:
    """Its first configs have GPT-2's names. Past 2,048 tokens they would need another RoPE."""
    ours = {"n_embd": "hidden_size", "n_inner": "intermediate_size", "n_layer": "num_hidden_layers"}
    ours |= {"n_head": "num_attention_heads", "layer_norm_epsilon": "layer_norm_eps"}
    ours |= {"rotary_emb_base": "rope_theta", "max_trained_positions": "max_position_embeddings"}
    given = {"rope_theta": 1000.0} | {ours[k]: config[k] for k in ours if config.get(k)} | config
    usual = {"vocab_size": 30528, "max_position_embeddings": 2048, "hidden_act": "silu"}
    fields = sizes(given, **usual, type_vocab_size=2)
    biases = {"attention_bias": False, "mlp_bias": False}
    rope = rope_parameters(given, fields["max_position_embeddings"])
    return fields | biases | {"is_gated": True, "rope": rope}


def _names(
    start: str, modules: dict[str, str], head: tuple[str, str], norm: str = "embeddings.LayerNorm"
) -> Names:
    """Of safetensors. `modules` are a layer's, whose names there begin with `start`."""
    outside = {
        "embed_tokens": "embeddings.word_embeddings",
        "segments": "embeddings.token_type_embeddings",
        "positions": "embeddings.position_embeddings",
        "embedding_norm": norm,
        "position_bias": "encoder.relative_attention_bias.weight",
        **{f"pooler.layers.{n}.linear": name for n, name in enumerate(head)},
    }
    return Names(
        outside | {f"layers.{{}}.{ours}": f"{start}.{{}}.{its}" for ours, its in modules.items()},
        renamed={
            r"^(bert|roberta|distilbert|mpnet|nomic_bert)\.": "",
            r"gamma$": "weight",
            r"beta$": "bias",
        },
        unused=r"^(cls|lm_head|vocab_\w+)\.|^embeddings\.\w+_ids$",
    )


def _layer(attention: str, norm: str, mlp: str, last_norm: str) -> dict[str, str]:
    maps = [f"self_attn.{x}_proj" for x in "qkvo"] + ["mlp.up_proj", "mlp.down_proj"]
    theirs = [*attention.split(), *mlp.split()]
    return dict(zip(maps, theirs, strict=True)) | {"attention_norm": norm, "mlp_norm": last_norm}


_MLP = "intermediate.dense output.dense", "output.LayerNorm"
_BERT = _layer(
    "attention.self.query attention.self.key attention.self.value attention.output.dense",
    "attention.output.LayerNorm",
    *_MLP,
)
_MPNET = _layer(" ".join(f"attention.attn.{x}" for x in "qkvo"), "attention.LayerNorm", *_MLP)
_DISTILBERT = _layer(
    " ".join(f"attention.{x}_lin" for x in ("q", "k", "v", "out")),
    "sa_layer_norm",
    "ffn.lin1 ffn.lin2",
    "output_layer_norm",
)
_NOMIC = _layer("attn.Wqkv " * 3 + "attn.out_proj", "norm1", "mlp.fc11 mlp.fc2", "norm2")
_NOMIC["mlp.gate_proj"] = "mlp.fc12"
_POOLER, _HEAD = ("pooler.dense", "classifier"), ("classifier.dense", "classifier.out_proj")

_GGUF = _layer(
    "attn_q attn_k attn_v attn_output", "attn_output_norm", "ffn_up ffn_down", "layer_output_norm"
)
GGUF_NAMES = Names(
    {f"layers.{{}}.{ours}": f"blk.{{}}.{its}" for ours, its in _GGUF.items()}
    | {"layers.{}.mlp.gate_proj": "blk.{}.ffn_gate", "embed_tokens": "token_embd"}
    | {
        "segments": "token_types",
        "positions": "position_embd",
        "embedding_norm": "token_embd_norm",
    },
    joined={"attn_qkv.weight": tuple(f"attn_{x}.weight" for x in "qkv")},
)


def _first_token(activation: str, config: Config) -> Config:
    width = config.get("hidden_size") or config.get("dim", 768)
    return {"modes": ["cls"], "layers": [{"width": width, "activation": activation}]}


def _family(name: str, read: Callable[[Config], Config], names: Names, **more: Any) -> Family:
    usual: Config = {"classifier": partial(_first_token, "tanh"), "fixed": FIXED}
    return Family(name, BertConfig, Bert, read, names, task=Task.POOL, **usual | more)


BERT = _family("bert", _read_bert, _names("encoder.layer", _BERT, _POOLER), gguf_names=GGUF_NAMES)
ROBERTA = _family(
    "roberta",
    partial(_read_roberta, vocab_size=50265, type_vocab_size=2),
    _names("encoder.layer", _BERT, _HEAD),
    aliases=("xlm-roberta", "camembert"),
)
MPNET = _family("mpnet", _read_mpnet, _names("encoder.layer", _MPNET, _HEAD))
DISTILBERT = _family(
    "distilbert",
    _read_distilbert,
    _names("transformer.layer", _DISTILBERT, ("pre_classifier", "classifier")),
    classifier=partial(_first_token, "relu"),
)
NOMIC_BERT = _family(
    "nomic_bert",
    _read_nomic,
    _names("encoder.layers", _NOMIC, _POOLER, norm="emb_ln"),
    gguf_names=GGUF_NAMES,
    aliases=("nomic-bert",),
    fixed=FIXED | _NOMIC_FIXED | {"activation_function": "swiglu", "rotary_emb_fraction": 1.0},
)
