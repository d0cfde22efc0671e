"""MLX's exports, which keep transformers' config and most of its names, but not all its values."""

import re
from dataclasses import replace

from jaxinfer.converters.safetensors.shards import Stored
from jaxinfer.errors import ModelError
from jaxinfer.models.family import Family
from jaxinfer.models.names import Names

_CONVOLUTION = re.compile(r"layers\.\d+\.(linear_attn|self_attn|conv)\.(\w_)?conv(1d)?\.weight$")


def as_in_transformers(files: dict[str, Stored], family: Family) -> tuple[dict[str, Stored], Names]:
    """As MLX itself does, tells an export by its convolutions, which are [channels, taps, 1]."""
    turned = {
        name: replace(stored, shape=(stored.shape[0], 1, stored.shape[1]))
        for name, stored in files.items()
        if _CONVOLUTION.search(name) and stored.shape[2:] == (1,)
    }
    if not turned:
        return files, family.safetensors_names
    if family.mlx_names is None:
        stored = next(iter(turned.values()))
        raise ModelError(
            f"{stored.path}: {stored.name} is laid out for MLX, whose exports of {family.name} "
            "are not supported"
        )
    return files | turned, family.mlx_names
