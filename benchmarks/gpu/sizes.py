"""What the GPU check runs: published shapes, or a rehearsal small enough for any device."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HYBRIDS = ["qwen3.5-27b", "qwen3.6-35b-a3b"]
DRAFTERS = ["mtp", "dflash2"]  # for the first of them

_TINY = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 512}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_TINY_HYBRID = _TINY | {"num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 16}
_TINY_HYBRID |= {"max_position_embeddings": 256}
_SMALL = {"vocab_size": 1000, "hidden_size": 512, "intermediate_size": 1536, "head_dim": 128}
_SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
_RECURRENT = {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
# For the first stage: a config, and the formats of the weights and of the KV.
TINY_MODELS: dict[str, tuple[dict[str, Any], str, str]] = {
    "dense": (_SMALL | {"model_type": "qwen3"}, "fp8", "fp8"),
    "hybrid": (_SMALL | _RECURRENT | {"model_type": "qwen3_5"}, "nvfp4", "bf16"),
    "experts": (_SMALL | _EXPERTS | {"model_type": "qwen3_moe"}, "int4", "bf16"),
}


def _shape(name: str) -> dict[str, Any]:
    return dict(json.loads(Path(f"configs/shapes/{name}.json").read_text()))


@dataclass(frozen=True)
class Sizes:
    config: dict[str, Any]  # Qwen3-8B's
    hybrids: dict[str, dict[str, Any]]
    dflash2: dict[str, Any]
    prompt: int
    decoded: int
    matrix_side: int  # of the product that measures the matmul rate
    attention_rows: int
    attention_tokens: int
    requests: int  # at once, for throughput
    request_tokens: int  # in, and as many out

    @property
    def layer_weights(self) -> int:
        """Those that every token of a prompt is multiplied with."""
        c = self.config
        heads = c["num_attention_heads"] + c["num_key_value_heads"]
        width = 2 * heads * c["head_dim"] + 3 * c["intermediate_size"]
        return c["num_hidden_layers"] * c["hidden_size"] * width


def sizes_for(rehearse: bool) -> Sizes:
    dflash2 = _shape(f"{HYBRIDS[0]}-dflash2")
    if rehearse:
        hybrids = {name: _shape(name) | _TINY_HYBRID for name in HYBRIDS}
        dflash2["dflash_config"] |= {"mask_token_id": 0, "target_layer_ids": [0]}
        dflash2 |= _TINY | {"layer_types": ["sliding_attention"]}
        return Sizes(_shape("qwen3-8b") | _TINY, hybrids, dflash2, 128, 8, 256, 2, 128, 6, 40)
    hybrids = {name: _shape(name) for name in HYBRIDS}
    return Sizes(_shape("qwen3-8b"), hybrids, dflash2, 2048, 128, 8192, 64, 4096, 256, 1000)
