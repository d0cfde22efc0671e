"""What the GPU check runs: Qwen3-8B's shape, or a rehearsal small enough for any device."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_QWEN3_8B = json.loads(Path("configs/shapes/qwen3-8b.json").read_text())
_TINY = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 512}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}


@dataclass(frozen=True)
class Sizes:
    config: dict[str, Any]
    prompt: int
    decoded: int
    matrix_side: int  # of the product that measures the matmul rate
    attention_rows: int
    attention_tokens: int

    @property
    def layer_weights(self) -> int:
        """Those that every token of a prompt is multiplied with."""
        c = self.config
        heads = c["num_attention_heads"] + c["num_key_value_heads"]
        width = 2 * heads * c["head_dim"] + 3 * c["intermediate_size"]
        return c["num_hidden_layers"] * c["hidden_size"] * width


def sizes_for(rehearse: bool) -> Sizes:
    if rehearse:
        return Sizes(_QWEN3_8B | _TINY, 128, 8, 256, 2, 128)
    return Sizes(_QWEN3_8B, 2048, 128, 8192, 64, 4096)
