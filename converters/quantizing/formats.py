"""Which weights are packed, and in what formats for `model.quantize`."""

import logging
from collections.abc import Iterator, Mapping

from jaxinfer.checkpoint.bundle import Bundle, Stream, TensorInfo
from jaxinfer.errors import ModelError
from jaxinfer.layers.weights import Declared
from jaxinfer.models.registry import find_family
from jaxinfer.quant import NVFP4, Affine, Float8, Tensor
from jaxinfer.quant.grids import Encodable, Values
from jaxinfer.quant.quantize import largest_magnitude, quantize

log = logging.getLogger(__name__)

Formats = Mapping[str, Encodable]  # by the name of a weight
Importances = Mapping[str, Values]  # of each matrix's columns, where known

INT8 = Affine(8, 32)
# For the layers, and for the embeddings and head, which lose too much at four bits.
_FORMATS: dict[str, tuple[Encodable, Encodable]] = {
    "fp8": (Float8(), Float8()),
    "nvfp4": (NVFP4(), Float8()),
    "int8": (INT8, INT8),
    "int6": (Affine(6, 32), INT8),
    "int5": (Affine(5, 32), INT8),
    "int4": (Affine(4, 32), INT8),
    "int3": (Affine(3, 32), INT8),
}
_SENSITIVE = "gates", "pooled"  # and small, as kernels of convolutions are
_LARGEST_WEIGHT = 65504  # as scales are float16


def quantized(bundle: Bundle, name: str) -> Bundle:
    return rounded(bundle, named_formats(bundle, name), {})


def own_weights(bundle: Bundle) -> dict[str, Declared]:
    """Those of its network, which leaves out towers and n-gram tables."""
    possible = find_family(bundle.info.family).network(bundle.info.config).possible_weights()
    return {name: weight for name, weight in possible.items() if name in bundle.tensors}


def is_table(weight: Declared) -> bool:
    return weight.axes[0] in ("vocabulary", "positions")


def packable(bundle: Bundle, block: int) -> dict[str, Declared]:
    """The matrices to pack, in formats with blocks of so many columns."""
    if bundle.is_packed:
        raise ModelError(f"{bundle.info.name} is quantized already: start from a float model")
    matrices = {
        name: w
        for name, w in own_weights(bundle).items()
        if w.shape[1:] and w.axes[0] not in _SENSITIVE and w.axes[1] != "kernel"
    }
    fitting = {name: w for name, w in matrices.items() if w.shape[1] % block == 0}
    if kept := len(matrices) - len(fitting):
        log.warning(
            "%d matrices stay unquantized, as their widths are no multiple of %d", kept, block
        )
    return fitting


def named_formats(bundle: Bundle, name: str) -> Formats:
    formats = _FORMATS[name]
    return {n: formats[is_table(w)] for n, w in packable(bundle, formats[0].block).items()}


def in_range(name: str, matrix: Tensor) -> Tensor:
    """Refuses a matrix that would spoil its scales, as one from a diverged training does."""
    if not (largest := largest_magnitude(matrix)) <= _LARGEST_WEIGHT:
        raise ModelError(f"{name} cannot be quantized, as it has a value of {largest:.3g}")
    return matrix


def rounded(bundle: Bundle, formats: Formats, importances: Importances) -> Bundle:
    """Each weight to its nearest value."""

    def read_tensors() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in bundle.read_tensors():
            if name in formats:
                tensor = quantize(in_range(name, tensor), formats[name], importances.get(name))
            yield name, tensor

    return in_formats(bundle, formats, read_tensors)


def in_formats(bundle: Bundle, formats: Formats, read_tensors: Stream) -> Bundle:
    packed = {name: TensorInfo(its, bundle.tensors[name].shape) for name, its in formats.items()}
    texts = bundle.tokenizer_json, bundle.chat_template
    return Bundle(bundle.info, bundle.tensors | packed, read_tensors, *texts)
