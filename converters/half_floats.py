"""float16 matrices that were made from bfloat16 ones, as those of most F16 GGUFs are.

Back in bfloat16 they have the same values, and some CPUs multiply them nearly twice as fast.
"""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from jaxinfer.checkpoint.bundle import Bundle, TensorInfo
from jaxinfer.quant import Floats, Tensor

_EVERY = np.arange(2**16, dtype=np.uint16).view(np.float16)
with np.errstate(all="ignore"):
    _FITS = _EVERY.astype(jnp.bfloat16).astype(np.float16) == _EVERY  # by the bits of a float16
_AT_ONCE = 2**20


def in_bfloat16_if_exact(bundle: Bundle) -> Bundle:
    """All of them or none. Reading stops at the first that would change."""
    halves = {
        name: TensorInfo(Floats("bfloat16"), info.shape)
        for name, info in bundle.tensors.items()
        if info.format == Floats("float16") and len(info.shape) > 1
    }
    if not halves or bundle.is_packed:
        return bundle
    if not all(_fits(tensor) for name, tensor in bundle.read_tensors() if name in halves):
        return bundle

    def read_tensors() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in bundle.read_tensors():
            if name in halves:
                tensor = Tensor.of_floats(tensor.parts["values"].astype(jnp.bfloat16))
            yield name, tensor

    tensors = bundle.tensors | halves
    return Bundle(bundle.info, tensors, read_tensors, bundle.tokenizer_json, bundle.chat_template)


def _fits(tensor: Tensor) -> bool:
    bits = tensor.parts["values"].reshape(-1).view(np.uint16)
    return all(_FITS[bits[at : at + _AT_ONCE]].all() for at in range(0, bits.size, _AT_ONCE))
