"""The integer layouts of GPTQ, AWQ and compressed-tensors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxinfer.converters.integers import Bytes, Integers, integer_weight, unpack
from jaxinfer.converters.safetensors.companions import FLOAT_TYPES, Companions, misfit
from jaxinfer.converters.safetensors.shards import Stored
from jaxinfer.converters.weights import Weight
from jaxinfer.errors import ModelError

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight outputs is


def gptq_or_awq(codes: Stored, companions: Companions) -> Weight:
    """Both store [inputs, outputs]. GPTQ packs its words along the inputs, and AWQ the outputs."""
    scales, zeros, config = companions.take("scales"), companions.take("qzeros"), companions.config
    if config.get("quant_method") not in ("gptq", "awq"):
        raise ModelError(
            f"{codes.path} has {codes.name}, but the config names neither GPTQ nor AWQ"
        )
    if any(len(tensor.shape) != 2 or 0 in tensor.shape for tensor in (codes, scales, zeros)):
        raise misfit(scales, codes)
    (groups, rows), is_awq = scales.shape, config["quant_method"] == "awq"
    bits = 32 * zeros.shape[1] // rows or 1
    columns = codes.shape[0] if is_awq else codes.shape[0] * 32 // bits
    if codes.shape[1] != (rows / 8 if is_awq else rows):
        raise misfit(scales, codes)
    if zeros.type != "I32" or zeros.shape != (groups, rows * bits / 32) or (is_awq and bits != 4):
        raise misfit(zeros, codes)

    def read_awq() -> Integers:
        def outputs(words: NDArray[Any]) -> Bytes:
            eights = unpack(words, 4).reshape(len(words), -1, 8)
            return eights[..., _AWQ_PLACES].reshape(len(words), -1).T

        words = codes.read()

        def some(rows: slice) -> Bytes:
            whole = outputs(words[:, rows.start // 8 : -(-rows.stop // 8)])
            return whole[rows.start % 8 :][: rows.stop - rows.start]

        return Integers(some, scales.read().T, outputs(zeros.read()))

    def read_gptq() -> Integers:
        words, points = codes.read().T, unpack(zeros.read(), bits).T
        if config.get("checkpoint_format", config.get("format")) != "gptq_v2":
            points = points + 1 & 2**bits - 1  # the first version stores one less
        return Integers(lambda rows: unpack(words[rows], bits), scales.read().T, points)

    group = _group_size([config.get("group_size")], columns, groups)
    read, indices = read_awq if is_awq else read_gptq, companions.optional("g_idx")
    return _weight(codes, scales, (rows, columns), bits, group, True, indices, read)


def compressed_tensors(codes: Stored, companions: Companions) -> Weight:
    """Signed bytes, or words of codes offset to be unsigned. Zero points are either too."""
    scales, zeros = companions.take("weight_scale"), companions.optional("weight_zero_point")
    shape = codes.shape
    if codes.type == "I32":
        shape = tuple(companions.take("weight_shape").read().ravel().tolist())
    if len(shape) != 2 or min(shape) < 1 or codes.shape[:-1] != shape[:1]:
        raise ModelError(f"{codes.path}: {codes.name} is {codes.shape}, for a weight of {shape}")
    rows, columns = shape
    bits = 8 * codes.dtype.itemsize * codes.shape[1] // columns
    levels = math.prod(scales.shape)
    groups = levels // rows or 1
    if levels != 1 and scales.shape not in [(rows,), (rows, groups)]:
        raise misfit(scales, codes)
    if zeros and (zeros.type, zeros.shape) not in [
        ("I8", scales.shape),
        ("I32", (-(-rows * bits // 32), groups)),
    ]:
        raise misfit(zeros, codes)

    def unsigned(values: NDArray[Any]) -> Bytes:
        if values.dtype == np.int32:
            return unpack(values, bits)
        return values.view(np.uint8) + np.uint8(2 ** (bits - 1))

    def per_row(values: NDArray[Any]) -> NDArray[Any]:
        return np.broadcast_to(values.reshape(-1, groups)[:rows], (rows, groups))

    def read() -> Integers:
        words = codes.read()
        points = per_row(unsigned(np.atleast_1d(zeros.read().T)).T) if zeros else None
        return Integers(lambda rows: unsigned(words[rows]), per_row(scales.read()), points)

    group = _group_size(_stated_groups(companions.config), columns, groups)
    indices = companions.optional("weight_g_idx")
    return _weight(codes, scales, (rows, columns), bits, group, bool(zeros), indices, read)


def _stated_groups(config: Any) -> list[Any]:
    """Every `group_size`, however deep."""
    if not isinstance(config, dict):
        return []
    return [
        config.get("group_size"),
        *(n for inner in config.values() for n in _stated_groups(inner)),
    ]


def _group_size(stated: list[Any], columns: int, groups: int) -> int:
    """Shapes alone would hide a short last group, and a config alone a layer that differs."""
    sizes = (size for size in stated if isinstance(size, int) and size > 0)
    return next((size for size in sizes if -(-columns // size) == groups), -(-columns // groups))


def _weight(
    codes: Stored,
    scales: Stored,
    shape: tuple[int, int],
    bits: int,
    group: int,
    zero_points: bool,
    indices: Stored | None,
    read: Callable[[], Integers],
) -> Weight:
    if scales.type not in FLOAT_TYPES:
        raise misfit(scales, codes)
    return integer_weight(
        f"{codes.path}: {codes.name}",
        shape,
        read,
        bits=bits,
        group=group,
        scale_type=scales.dtype,
        zero_points=zero_points,
        indices=indices.read() if indices else None,
    )
