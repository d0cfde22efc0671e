"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without positions, an MLP and
a mixture of experts. The last two square a ReLU, and have no gate."""

from typing import Any, Literal

from flax import nnx
from jax import Array

from jaxinfer.layers.basic import MLP, SQUARED_RELU, Axis, Linear, RMSNorm
from jaxinfer.layers.experts import Experts, MoEConfig, SigmoidMixtureOfExperts
from jaxinfer.layers.forward_context import ForwardContext
from jaxinfer.layers.mamba import Mamba2, MambaConfig
from jaxinfer.models import deepseek_v3, mamba_files, qwen3_moe
from jaxinfer.models.config_json import decoder_fields, require
from jaxinfer.models.decoder import Decoder, DecoderConfig, Size
from jaxinfer.models.family import Family
from jaxinfer.models.names import Names

Kind = Literal["linear_attention", "full_attention", "mlp", "moe"]


class NemotronConfig(DecoderConfig, frozen=True, kw_only=True):
    kinds: tuple[Kind, ...]  # for each layer
    mamba: MambaConfig
    expert_width: Size | None  # if experts work in a narrower space than the hidden states'

    def __post_init__(self) -> None:
        super().__post_init__()
        if "full_attention" not in self.kinds:
            raise ValueError("one layer must be full_attention")


class LatentMixture(SigmoidMixtureOfExperts):
    def __init__(self, hidden: Axis, mixture: MoEConfig, width: int) -> None:
        super().__init__(hidden, mixture, SQUARED_RELU)
        narrow = "features", width
        self.experts = Experts(mixture, narrow, SQUARED_RELU)
        self.fc1_latent_proj, self.fc2_latent_proj = Linear(hidden, narrow), Linear(narrow, hidden)

    def routed(self, x: Array, ids: Array, topk_weights: Array, step: ForwardContext) -> Array:
        mixed = self.experts(self.fc1_latent_proj(x, step), ids, topk_weights, step)
        return self.fc2_latent_proj(mixed, step)


class Layer(nnx.Module):
    def __init__(self, c: NemotronConfig, mixer: Any, mlp: Any) -> None:
        self.input_layernorm = RMSNorm(c.hidden, c.rms_norm_eps)
        self.self_attn, self.mlp = mixer, mlp

    def __call__(self, x: Array, angles: None, step: ForwardContext) -> Array:
        normed = self.input_layernorm.of(x)
        branch = self.mlp(normed, step) if self.mlp else self.self_attn(normed, None, step)
        return step.ops.add([x, step.ranks.all_reduce(branch)], step.count)


class Nemotron(Decoder):
    config: NemotronConfig

    def layer(self, layer: int) -> Layer:
        c, kind = self.config, self.config.kinds[layer]
        if kind == "full_attention":
            return Layer(c, self.mixer(layer), None)
        if kind == "linear_attention":
            return Layer(c, Mamba2(layer, c.hidden, c.mamba, c.rms_norm_eps), None)
        if kind == "mlp":
            inner = "mlp", c.intermediate_size
            return Layer(c, None, MLP(c.hidden, inner, bias=c.mlp_bias, activation="relu2"))
        if c.mixture and c.expert_width:
            return Layer(c, None, LatentMixture(c.hidden, c.mixture, c.expert_width))
        return Layer(c, None, self.mlp(layer, SQUARED_RELU))

    def rope_of(self, layer: int) -> None:
        return None


_LETTERS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}


def read_config(config: dict[str, Any]) -> dict[str, Any]:
    require(config, mlp_hidden_act="relu2", mamba_hidden_act="silu", sliding_window=None)
    mamba_files.require_free_steps(config)
    stated = config.get("layers_block_type") or config.get("layer_types")
    kinds = [
        (_LETTERS | mamba_files.KINDS).get(k, k)
        for k in stated or config["hybrid_override_pattern"]
    ]
    usual = {"head_dim": 128, "num_key_value_heads": 8}
    fixed = {
        "num_hidden_layers": len(kinds),
        "rms_norm_eps": config.get("layer_norm_epsilon", 1e-5),
    }
    fields = decoder_fields(usual | config | fixed, trained_context=4096)
    if "moe" in kinds:
        require(config, mlp_bias=False)
        mixture = deepseek_v3.read_mixture({"num_experts_per_tok": 2} | config)
        fields["mixture"] = mixture | {"shared_size": config["moe_shared_expert_intermediate_size"]}
    return fields | {
        "kinds": kinds,
        "mlp_bias": config.get("mlp_bias", False),
        "expert_width": config.get("moe_latent_size"),
        "mamba": {
            "heads": config["mamba_num_heads"],
            "groups": config.get("mamba_n_groups", config.get("n_groups", 8)),
            "head_dim": config["mamba_head_dim"],
            "state_size": config["ssm_state_size"],
            "taps": config.get("mamba_d_conv", config.get("conv_kernel", 4)),
            "conv_bias": config.get("mamba_conv_bias", config.get("use_conv_bias", True)),
            "bias": config.get("use_bias", False),
        },
    }


_MLP = ("up_proj", "down_proj")
SAFETENSORS_NAMES: Names = Names(
    {"embed_tokens": "backbone.embeddings", "norm": "backbone.norm_f", "lm_head": "lm_head"},
    prefix="backbone.",
    values=mamba_files.VALUES,
    joined={f"experts.{x}": (f"experts.{x}.weight",) for x in _MLP},
    has_experts_apart=True,
    renamed={r"^model\.": "backbone.", r"\.embedding\.": ".embeddings."},
).in_layers(
    "backbone.layers.{}.",
    {"input_layernorm": "norm", "mlp.router": "mixer.gate"}
    | {"mlp.bias": "mixer.gate.e_score_correction_bias"}
    | {f"self_attn.{x}_proj": f"mixer.{x}_proj" for x in "qkvo"}
    | {f"mlp.{at}{x}": f"mixer.{at}{x}" for at in ("", "experts.") for x in _MLP}
    | {f"mlp.shared_expert.{x}": f"mixer.shared_experts.{x}" for x in _MLP}
    | {f"mlp.fc{n}_latent_proj": f"mixer.fc{n}_latent_proj" for n in (1, 2)}
    | mamba_files.safetensors_names("self_attn", "mixer"),
)
GGUF_NAMES: Names = qwen3_moe.GGUF_NAMES.in_layers(
    "blk.{}.",
    {"mlp.fc1_latent_proj": "ffn_latent_down", "mlp.fc2_latent_proj": "ffn_latent_up"}
    | mamba_files.gguf_names("self_attn"),
)

FAMILY: Family = Family(
    "nemotron_h",
    NemotronConfig,
    Nemotron,
    read_config,
    SAFETENSORS_NAMES,
    GGUF_NAMES,
    aliases=("nemotron_h_moe",),
    gguf_pairs_neighbours=True,
)
