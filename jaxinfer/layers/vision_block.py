"""A layer of a vision transformer."""

from flax import nnx
from jax import Array

from jaxinfer.layers.attention import Attention
from jaxinfer.layers.basic import MLP, Axis, GatedMLP, LayerNorm, RMSNorm
from jaxinfer.layers.cache import PagedKV
from jaxinfer.layers.forward_context import ForwardContext, LayerContext
from jaxinfer.layers.rope import Angles


def normed(norm: RMSNorm | LayerNorm, x: Array, step: LayerContext) -> Array:
    return norm(x, step) if isinstance(norm, RMSNorm) else norm(x)


class Block(nnx.Module):
    """SigLIP's, or with RMS norms and a gated MLP."""

    def __init__(self, hidden: Axis, inner: Axis, kv: PagedKV, *, is_gated: bool) -> None:
        norm = RMSNorm if is_gated else LayerNorm
        self.norm1 = norm(hidden, 1e-6)
        self.attn = Attention(
            hidden, kv.kv_heads, kv, qkv_bias=True, output_bias=True, qk_norm_epsilon=None
        )
        self.norm2 = norm(hidden, 1e-6)
        self.mlp = GatedMLP(hidden, inner, bias=True) if is_gated else MLP(hidden, inner)

    def __call__(self, x: Array, angles: Angles | None, step: ForwardContext) -> Array:
        x = x + step.ranks.all_reduce(self.attn(normed(self.norm1, x, step), angles, step))
        return x + step.ranks.all_reduce(self.mlp(normed(self.norm2, x, step), step))
