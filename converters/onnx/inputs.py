"""The inputs with which a graph for text is traced."""

import numpy as np
import onnx

from jaxinfer.converters.onnx.genai import Interface
from jaxinfer.converters.onnx.graph import Graph
from jaxinfer.converters.onnx.trace import Values


def first_inputs(
    graph: Graph,
    interface: Interface,
    ids: Values,
    positions: Values,
    head_dim: int,
    **more: Values,
) -> dict[str, Values]:
    """One sequence, with an empty cache."""
    rows = {
        interface.input_ids: ids,
        interface.position_ids: positions,
        interface.attention_mask: np.ones_like(ids),
    } | more
    caches = tuple(name.partition("%d")[0] for name in (*interface.pasts, *interface.states))
    inputs = {}
    for name, value in graph.inputs.items():
        tensor = value.type.tensor_type
        if name in rows:
            axes = (3, 1, 1) if len(tensor.shape.dim) == 3 else (1, 1)  # of multimodal positions
            inputs[name] = np.tile(rows[name], axes).astype(
                np.int32 if tensor.elem_type == onnx.TensorProto.INT32 else np.int64
            )
        elif name in interface.features:
            inputs[name] = np.zeros((0, tensor.shape.dim[-1].dim_value), np.float32)
        elif name.startswith(caches):
            shape = [size.dim_value for size in tensor.shape.dim]
            shape[-1:] = [sum(shape[-1:]) or head_dim]
            if shape.count(0) > 1:  # the batch, which comes before the length
                shape[shape.index(0)] = 1
            inputs[name] = np.zeros(shape if 0 in shape else [0], np.float32)
    return inputs
