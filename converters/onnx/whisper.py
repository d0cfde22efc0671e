"""Whisper's weights, from the encoder and the decoder of onnxruntime-genai's builder."""

from pathlib import Path
from typing import Any

from jaxinfer.converters.matching import family_and_config
from jaxinfer.converters.onnx.assignment import assign, weights_of
from jaxinfer.converters.onnx.graph import Graph, Node
from jaxinfer.converters.onnx.hearing import Hearing
from jaxinfer.converters.onnx.survey import survey
from jaxinfer.converters.onnx.trace import Held, Trace, Unexpected, Use
from jaxinfer.converters.text_files import with_audio_files
from jaxinfer.converters.weights import Weight
from jaxinfer.models import Family


def match_whisper(
    folder: Path, hearing: Hearing, graph: Graph
) -> tuple[Family, dict[str, Any], dict[str, Weight]]:
    survey(trace := Trace(), graph, hearing.outputs, _note)
    if len(trace.tables) != 3 or len(trace.products) < 9:
        raise Unexpected("its logits do not come from positions, embeddings, layers and a head")
    _check_heads(graph, hearing.sizes)
    matrices, (positions, embeddings, _) = (
        [use.weight for use in uses] for uses in (trace.products, trace.tables)
    )
    widths = [matrix.shape[1] for matrix in matrices]
    shown = {
        "num_mel_bins": widths[0] // 3,
        "max_source_positions": positions.shape[0],
        "encoder_ffn_dim": widths[
            5 if matrices[2].shape[0] > widths[2] else 7
        ],  # by its q, k and v
        "decoder_ffn_dim": widths[-2],
        "tie_word_embeddings": embeddings.equals(matrices[-1]),  # the builder stores a copy
    }
    family, config = family_and_config(with_audio_files(folder, hearing.sizes | shown))
    model = family.network(config)
    return family, config, weights_of(model, assign(model, trace))


def _note(trace: Trace, node: Node, operands: list[Any]) -> bool:
    match node.op, operands:
        case ("Add", [None, Held(rank=2) as table]) | ("Slice", [Held(rank=2) as table, *_]):
            trace.tables.append(Use(table.weight()))  # of positions
        case "Attention", [None, Held(rank=2) as matrix, Held() as bias, *_]:
            trace.use_matrix(matrix.transposed().weight())
            trace.use_bias(bias)
        case _:
            return False
    return True


def _check_heads(graph: Graph, sizes: dict[str, Any]) -> None:
    stated = sizes["encoder_attention_heads"], sizes["decoder_attention_heads"]
    found = [node.attributes["num_heads"] for node in graph.nodes if "num_heads" in node.attributes]
    if found and (found[0], found[-1]) != stated:
        raise Unexpected(f"its graphs have {found[0]} and {found[-1]} heads, not {stated}")
