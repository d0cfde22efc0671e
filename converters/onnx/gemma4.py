"""Gemma 4's decoder and embeddings, as Microsoft's mobius exports them.

Its weights are taken by their order and their shapes, and its settings from its attention nodes.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from jaxinfer.converters.matching import family_and_config
from jaxinfer.converters.onnx.assignment import assign, weights_of
from jaxinfer.converters.onnx.genai import GenAI
from jaxinfer.converters.onnx.graph import Graph, Node
from jaxinfer.converters.onnx.rope import proportional_rope
from jaxinfer.converters.onnx.survey import PRODUCTS, survey
from jaxinfer.converters.onnx.trace import Held, Trace, Unexpected
from jaxinfer.converters.weights import Weight
from jaxinfer.models.family import Family


@dataclass(frozen=True)
class _Attention:
    products: int  # before it
    window: int | None
    angles: tuple[Held, ...]  # tables of cosines and sines
    kv_heads: int


@dataclass
class _Notes:
    graph: Graph
    layers: list[_Attention] = field(default_factory=list)
    scalars: list[Weight] = field(default_factory=list)
    epsilon: float | None = None
    cap: float | None = None  # of the logits

    def __call__(self, trace: Trace, node: Node, operands: list[Any]) -> bool:
        self.epsilon = node.attributes.get("epsilon", self.epsilon)
        self.cap = None if node.op in PRODUCTS else self.cap
        match node.op, operands:
            case "Attention" | "GroupQueryAttention", _:
                self.layers.append(self._attention(trace, node, operands))
            case "Gather", [Held(), None]:
                rotations = (n for n in self.graph.nodes if n.op == "RotaryEmbedding")
                return any(node.outputs[0] in rotation.inputs[1:] for rotation in rotations)
            case "Mul", [None, Held(rank=1) as factor] if factor.stored.shape == (1,):
                self.scalars.append(factor.weight())
            case "Div", [None, Held(rank=0) as cap]:
                self.cap = trace.values(cap).item()
            case "Gelu", _:
                if node.attributes.get("approximate") != b"tanh":
                    raise Unexpected("it is not the approximation with tanh")
            case _:
                return False
        return True

    def _attention(self, trace: Trace, node: Node, operands: list[Any]) -> _Attention:
        """ONNX's own node has rotations and a mask before it, and ONNX Runtime's has them in it."""
        node.require(softcap=0, rotary_interleaved=0)
        if node.attributes.get("scale") != 1:
            raise Unexpected("it scales its scores")
        graph, angles = self.graph, tuple(filter(None, operands[7:9]))
        if not angles:
            rotation = graph.makers[node.inputs[0]]
            rotation.require(interleaved=0, rotary_embedding_dim=0)
            angles = tuple(
                Held(graph.stored[graph.makers[n].inputs[0]]) for n in rotation.inputs[1:3]
            )
        window = max(node.attributes.get("local_window_size", 0), 0)
        for part in graph.making(node.inputs[3]) if node.op == "Attention" else ():
            if part.op == "Less":
                window = int(graph.stored[part.inputs[1]].read().item())
        return _Attention(
            len(trace.products), window or None, angles, node.attributes["kv_num_heads"]
        )


def match_gemma4(graph: Graph, genai: GenAI) -> tuple[Family, dict[str, Any], dict[str, Weight]]:
    trace, notes, names = Trace(), _Notes(graph), genai.interface
    outputs = [*filter(None, [names.per_layer_inputs]), names.logits]
    if missing := [name for name in outputs if name not in graph.outputs]:
        raise Unexpected(f"it has no output called {missing[0]}")
    try:
        survey(trace, graph, outputs, notes)
        family, config = family_and_config(genai.sizes | _shown(trace, notes, genai))
    except (LookupError, ArithmeticError):
        raise Unexpected("it lacks some of the layers") from None
    if names.per_layer_inputs:  # they were followed first, and their modules are made last
        trace.products.append(trace.products.pop(0))
        trace.norms.append(trace.norms.pop(0))
    model = family.build(config)
    scalars = {f"layers.{n}.layer_scalar": weight for n, weight in enumerate(notes.scalars)}
    if len(scalars) != len(notes.layers):
        raise Unexpected("its layers do not each end with a factor")
    return family, config, weights_of(model, assign(model, trace)) | scalars


def _shown(trace: Trace, notes: _Notes, genai: GenAI) -> dict[str, Any]:
    """As a config.json would have it."""
    layers, has_inputs = notes.layers, bool(genai.interface.per_layer_inputs)
    after = 4 + 2 * has_inputs  # the products of a layer that follow its attention
    ends = [has_inputs - after, *(layer.products for layer in layers)]
    projections = [end - start - after for start, end in pairwise(ends)]
    inner = [trace.products[layer.products + 1].weight.shape[0] for layer in layers]
    far, near = layers[-1], next((layer for layer in layers if layer.window), layers[-1])
    return {
        "layer_types": [f"{'sliding' if x.window else 'full'}_attention" for x in layers],
        "sliding_window": near.window or 1,
        "rope_parameters": {
            "full_attention": proportional_rope(*far.angles),
            "sliding_attention": proportional_rope(*near.angles),
        },
        "global_head_dim": 2 * far.angles[0].stored.shape[1],
        "num_global_key_value_heads": far.kv_heads,
        "attention_k_eq_v": 2 in projections,
        "num_kv_shared_layers": projections.count(1),
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": has_inputs * trace.norms[0].weight.shape[0],
        "vocab_size": (vocabulary := trace.tables[0].weight.shape[0]),
        "vocab_size_per_layer_input": vocabulary,
        "rms_norm_eps": notes.epsilon,
        "final_logit_softcapping": notes.cap,
        "tie_word_embeddings": False,
        "pad_token_id": genai.special_ids.get("pad_token"),
    }
