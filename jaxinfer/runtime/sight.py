"""The plan for a vision tower: the sizes of frame that it is compiled for, within its budget."""

from dataclasses import dataclass

import numpy as np
from jax import ShapeDtypeStruct

from jaxinfer.config.values import format_bytes
from jaxinfer.errors import ConfigError
from jaxinfer.layers.cache import CacheLayout
from jaxinfer.layers.looking import Looking
from jaxinfer.models.qwen_vision import Tower

_FEWEST_TOKENS = 64  # of a bucket


@dataclass(frozen=True)
class Sight:
    tower: Tower
    layout: CacheLayout  # of the keys and values of one layer
    buckets: tuple[int, ...]  # in tokens
    kept_bytes: int  # for the outputs of recent frames

    @staticmethod
    def within(
        budget: int, tower: Tower, step_tokens: int, context: int, *, is_cpu: bool, is_exact: bool
    ) -> "Sight":
        """A quarter of the budget keeps outputs, and the rest is for encoding one frame."""
        c, kv = tower.config, tower.blocks[0].attn.cache
        layout = Looking.layout(kv, is_cpu=is_cpu, is_exact=is_exact)

        output = 4 * tower.outputs * c.out_hidden_size
        attention = kv.kv_heads * (6 * layout.page.shape[-1] + 2 * 256)
        patch = c.patch_values + 4 * (3 * c.hidden_size + max(attention, 3 * c.intermediate_size))
        each, fixed = c.token_patches * patch + 2 * output, step_tokens * output
        fitting = (budget * 3 // 4 - fixed) // each // _FEWEST_TOKENS * _FEWEST_TOKENS
        if fitting <= 0:
            least = format_bytes((fixed + _FEWEST_TOKENS * each) * 4 / 3)
            raise ConfigError(f"vision.memory_budget must be more than {least} for this model")
        wanted = min(context, max(c.image_pixels[1], c.video_pixels[1]) // c.token_side**2)
        most, growth = min(fitting, wanted + -wanted % _FEWEST_TOKENS), 4 if is_cpu else 2
        sizes = {min(_FEWEST_TOKENS * growth**power, most) for power in range(16)}
        return Sight(tower, layout, tuple(sorted(sizes)), budget // 4)

    def outputs(self, tokens: int) -> ShapeDtypeStruct:
        shape = tokens, self.tower.outputs, self.tower.config.out_hidden_size
        return ShapeDtypeStruct(shape, np.float32)
