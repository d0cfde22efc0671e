"""The weights that a folder's tensors make up. A quantized one takes several tensors.

Checkpoints mix formats, so each weight's is told from its own tensors rather than from a config.
"""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from jaxinfer.checkpoint.bundle import TensorInfo
from jaxinfer.converters.integers import unpack
from jaxinfer.converters.safetensors.activations import declares_fp8_inputs
from jaxinfer.converters.safetensors.companions import FLOAT_TYPES, Companions, misfit
from jaxinfer.converters.safetensors.integers import compressed_tensors, gptq_or_awq
from jaxinfer.converters.safetensors.shards import Stored
from jaxinfer.converters.weights import Weight
from jaxinfer.errors import ModelError
from jaxinfer.quant import NVFP4, Float8, Floats, Table, Tensor, bitplanes

# Fixed scales for activations and KV. Ours come from the values themselves.
_UNUSED = (
    "rotary_emb.inv_freq",
    ".activation_scale",
    ".input_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".k_scale",
    ".v_scale",
    ".q_scale",
    ".kv_scale",
)
_FP8_GROUPS = 128, 32
_SHARD = re.compile(r"(.+)\.shard_\d+\.weight")


def assemble(stored: Mapping[str, Stored], config: dict[str, Any]) -> dict[str, Weight]:
    """By the name that each weight has in a float model, with a layer's experts as one."""
    return _with_experts_stacked(each_weight(stored, config))


def each_weight(stored: Mapping[str, Stored], config: dict[str, Any]) -> dict[str, Weight]:
    left = {name: tensor for name, tensor in stored.items() if not name.endswith(_UNUSED)}
    for shard in filter(None, map(_SHARD.fullmatch, stored)):  # of a table with one scale for all
        if scale := stored.get(common := f"{shard[1]}.weight_scale"):
            left[f"{shard[0]}_scale"] = scale
            left.pop(common, None)
    weights = {}
    for name, tensor in stored.items():
        module, _, leaf = name.rpartition(".")
        if build := _BUILDERS.get((leaf, tensor.type)):
            companions = Companions(left.pop(name), module, left, config)
            weights[f"{module}.weight"] = build(tensor, companions)
        elif (stack := name.removesuffix("_blocks")) != name and f"{stack}_scales" in left:
            weights[stack] = _mxfp4(left.pop(name), left.pop(f"{stack}_scales"))
    return weights | {name: _floats(t) for name, t in left.items()}


def _with_experts_stacked(weights: dict[str, Weight]) -> dict[str, Weight]:
    """`experts.0.x`, `experts.1.x` and so on become `experts.x`."""
    stacks: dict[str, dict[int, Weight]] = {}
    for name in list(weights):
        if match := re.fullmatch(r"(.+\.experts)\.(\d{1,9})(\..+\.weight)", name):
            stacks.setdefault(match[1] + match[3], {})[int(match[2])] = weights.pop(name)
    for name, stack in stacks.items():
        if absent := set(range(len(stack))) - stack.keys():
            raise ModelError(f"{name} is missing for expert {min(absent)}")
        if len({expert.info for expert in stack.values()}) > 1 or len(stack[0].shape) != 2:
            raise ModelError(f"{name} differs between experts in its format or shape")
        if any(expert.order is not None for expert in stack.values()):
            raise ModelError(f"{name} is in activation order, which experts cannot be")
        weights[name] = Weight.stacked([stack[expert] for expert in range(len(stack))])
    return weights


def _floats(stored: Stored) -> Weight:
    if stored.type not in FLOAT_TYPES:
        raise ModelError(f"{stored.path}: {stored.name} is {stored.type}, which is not supported")
    *rows, columns = stored.shape or (1,)  # experts and convolutions have three axes
    shape = (math.prod(rows), columns) if rows else stored.shape
    info = TensorInfo(Floats.of(stored.dtype), shape)
    return Weight(info, lambda: Tensor.of_floats(stored.read().reshape(shape)))


def _fp8(codes: Stored, companions: Companions) -> Weight:
    """Despite its name, `weight_scale_inv` multiplies too."""
    scales = companions.take("weight_scale", "weight_scale_inv")
    if len(codes.shape) != 2 or scales.type not in FLOAT_TYPES:
        raise misfit(scales, codes)
    rows, columns = codes.shape
    height, width = _block(companions.config)
    blocks = -(-rows // height), -(-columns // width)
    if math.prod(scales.shape) == 1 or scales.shape in [(rows,), (rows, 1)]:
        group, height, width = None, rows // math.prod(scales.shape), columns
    elif scales.shape in [blocks, (blocks[0], 1, blocks[1], 1)]:  # ModelOpt keeps the blocks' axes
        groups = (size for size in _FP8_GROUPS if width % size == 0 and columns % size == 0)
        group = next(groups, 1)
    else:
        raise misfit(scales, codes)
    format = Float8(group, declares_fp8_inputs(companions.config, codes.name.rpartition(".")[0]))

    def read() -> Tensor:
        (name, part), _ = format.parts(codes.shape).items()
        values = scales.read().astype(np.float32).reshape(-1, -(-columns // width))
        by_group = values.repeat(width // (group or columns), axis=1)[:, : part.shape[1]]
        parts = {name: by_group.repeat(height, axis=0)[:rows], "codes": codes.read()}
        if (parts["codes"] & 0x7F == 0x7F).any():  # the kernels would read these as 480
            raise ModelError(f"{codes.path}: {codes.name} holds NaN")
        return Tensor(format, codes.shape, parts)

    weight = Weight(TensorInfo(format, codes.shape), read)
    return weight.mapped(np.asarray, codes.shape) if group == 1 else weight  # no kernel has it


def _block(config: dict[str, Any]) -> tuple[int, int]:
    """The rows and columns that share a scale. The last block of each may be smaller."""
    size = Annotated[int, msgspec.Meta(ge=1)]
    try:
        return msgspec.convert(config.get("weight_block_size") or (128, 128), tuple[size, size])
    except msgspec.ValidationError as error:
        raise ModelError(f"weight_block_size is not valid: {error}") from None


def _nvfp4(codes: Stored, companions: Companions) -> Weight:
    """ModelOpt's second scale multiplies, and compressed-tensors' global scale divides."""
    scales = companions.take("weight_scale")
    rows, pairs = codes.shape if len(codes.shape) == 2 else (0, 1)
    if scales.type != "F8_E4M3" or scales.shape != (rows, pairs / 8) or pairs % 16:
        raise misfit(scales, codes)
    overall = companions.take("weight_scale_2", "weight_global_scale")
    if overall.type != "F32" or math.prod(overall.shape) != 1:
        raise misfit(overall, codes)
    info = TensorInfo(NVFP4(), (rows, 2 * pairs))

    def read() -> Tensor:
        packed, group_scales, factor = codes.read(), scales.read(), overall.read().reshape(())
        factor = 1 / factor if overall.name.endswith("global_scale") else factor

        def encode(rows: slice) -> dict[str, Any]:
            words = bitplanes.pack(unpack(packed[rows], 4), 4)
            return {"row_scales": factor, "scales": group_scales[rows], "codes": words}

        return Tensor.from_rows(info.format, info.shape, encode)

    return Weight(info, read)


def _mxfp4(blocks: Stored, scales: Stored) -> Weight:
    """gpt-oss's experts, as [experts, rows, groups, bytes]."""
    if (
        {blocks.type, scales.type} != {"U8"}
        or blocks.shape != (*scales.shape, 16)
        or not scales.shape
    ):
        raise misfit(scales, blocks)
    count, table = math.prod(scales.shape[:-1]), Table("mxfp4")
    info = TensorInfo(table, (count, table.group * scales.shape[-1]))

    def read() -> Tensor:
        packed, exponents = (its.read().reshape(count, -1) for its in (blocks, scales))

        def encode(rows: slice) -> dict[str, Any]:
            return {"scales": exponents[rows], "codes": bitplanes.pack(unpack(packed[rows], 4), 4)}

        return Tensor.from_rows(info.format, info.shape, encode)

    return Weight(info, read)


# By the name and type of the tensor that holds the codes.
_BUILDERS = {
    ("weight", "F8_E4M3"): _fp8,
    ("weight", "U8"): _nvfp4,
    ("weight_packed", "U8"): _nvfp4,
    ("weight_packed", "I32"): compressed_tensors,
    ("weight", "I8"): compressed_tensors,
    ("qweight", "I32"): gptq_or_awq,
}
