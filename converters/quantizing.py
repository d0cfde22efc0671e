"""`model.quantize`: a float model with its matrices in a packed format."""

import logging
from collections.abc import Iterator

from jaxinfer.checkpoint.bundle import Bundle, TensorInfo
from jaxinfer.errors import ModelError
from jaxinfer.models.registry import find_family
from jaxinfer.quant import NVFP4, Affine, Float8, Format, Tensor
from jaxinfer.quant.quantize import quantize

log = logging.getLogger(__name__)

# For the layers, and for the embeddings and head, which lose too much at four bits.
_FORMATS: dict[str, tuple[Format, Format]] = {
    "fp8": (Float8(), Float8()),
    "nvfp4": (NVFP4(), Float8()),
    "int8": (Affine(8, 32), Affine(8, 32)),
    "int4": (Affine(4, 32), Affine(8, 32)),
}
_SENSITIVE = "gates", "pooled"  # and small, as kernels of convolutions are


def quantized(bundle: Bundle, name: str) -> Bundle:
    if bundle.is_packed:
        raise ModelError(f"{bundle.info.name} is quantized already: start from a float model")
    possible = find_family(bundle.info.family).network(bundle.info.config).possible_weights()
    declared = {name: weight for name, weight in possible.items() if name in bundle.tensors}
    matrices = {
        n: _FORMATS[name][w.axes[0] in ("vocabulary", "positions")]
        for n, w in declared.items()
        if w.shape[1:] and w.axes[0] not in _SENSITIVE and w.axes[1] != "kernel"
    }
    packed = {
        n: format for n, format in matrices.items() if declared[n].shape[1] % format.block == 0
    }
    if kept := len(matrices) - len(packed):
        log.warning(
            "%d matrices stay unquantized, as their rows are not whole %s blocks", kept, name
        )

    def read_tensors() -> Iterator[tuple[str, Tensor]]:
        for weight, tensor in bundle.read_tensors():
            yield weight, quantize(tensor, packed[weight]) if weight in packed else tensor

    tensors = bundle.tensors | {n: TensorInfo(f, declared[n].shape) for n, f in packed.items()}
    return Bundle(bundle.info, tensors, read_tensors, bundle.tokenizer_json, bundle.chat_template)
