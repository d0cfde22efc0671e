"""Whisper's weights, from the encoder and the decoder of onnxruntime-genai's builder."""

import math
from pathlib import Path
from typing import Any

from jaxinfer.converters.matching import family_and_config
from jaxinfer.converters.onnx.assignment import assign, weights_of
from jaxinfer.converters.onnx.dry_run import blank_inputs
from jaxinfer.converters.onnx.flow import Flow, check_activations, is_causal
from jaxinfer.converters.onnx.graph import Graph, Node
from jaxinfer.converters.onnx.processors import read_processor
from jaxinfer.converters.onnx.speech_config import SpeechConfig
from jaxinfer.converters.onnx.survey import survey
from jaxinfer.converters.onnx.trace import Held, Trace, Unexpected, Use
from jaxinfer.converters.text_files import TextAssets, with_audio_files
from jaxinfer.converters.tokenizers import parsed
from jaxinfer.converters.weights import Weight
from jaxinfer.models.family import Family
from jaxinfer.models.tower import Fields

_PROBED = 64  # tokens
_NOT_SPEECH = r"""
    ( (( ((( ) )) ))) [ [[ ] ]] { {{ } }} < << <<< > >> >>> 「 」 『 』 (' (" -( -[ -- ---
    " # * + / \ : ; = @ ^ _ ` | ~ ♪♪ ♪♪♪
"""
_MUSIC = "♩ ♪ ♫ ♬ ♭ ♮ ♯"  # of which the first token is enough


def match_whisper(
    folder: Path, speech: SpeechConfig, graph: Graph, text: TextAssets
) -> tuple[Family, dict[str, Any], dict[str, Weight]]:
    survey(trace := Trace(), graph, speech.outputs, _note)
    if len(trace.tables) != 3 or len(trace.products) < 9:
        raise Unexpected("its logits do not come from positions, embeddings, layers and a head")
    flow = Flow(graph, speech.outputs)
    _check_attention(flow, graph, speech.sizes)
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
        "activation_function": (activations := flow.activations() or ["none"])[-1],
    }
    layers = speech.sizes["encoder_layers"] + speech.sizes["decoder_layers"]
    check_activations(activations, ["gelu"] * 2 + activations[-1:] * layers)
    stated = with_audio_files(folder, speech.sizes | shown | _usually_suppressed(text))
    if (processor := folder / "audio_processor_config.json").exists():
        stated["processor"] |= read_processor(processor, "whisper")
    family, config = family_and_config(stated)
    model = family.network(config)
    return family, config, weights_of(model, assign(model, trace))


def _usually_suppressed(text: TextAssets) -> Fields:
    """As the published models list them, for a folder with no generation_config.json.

    They are the tokens that mark what is not speech, and at the start a blank or the end.
    """
    if not text.tokenizer_json:
        return {}
    tokenizer = parsed(text.tokenizer_json)

    def encode(spelling: str) -> list[int]:
        return tokenizer.encode(spelling, add_special_tokens=False).ids

    def spellings(marks: str) -> list[list[int]]:
        return [encode(lead + mark) for mark in marks.split() for lead in ("", " ")]

    whole = [ids for ids in spellings(_NOT_SPEECH) if len(ids) == 1]
    begun = [*spellings(_MUSIC), encode(" -"), encode(" '")]
    return {
        "suppress_tokens": sorted({ids[0] for ids in whole + begun}),
        "begin_suppress_tokens": [*encode(" "), tokenizer.token_to_id("<|endoftext|>")],
    }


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


def _check_attention(flow: Flow, graph: Graph, sizes: dict[str, Any]) -> None:
    """A layer of the decoder attends causally to its tokens, and then to all of the recording."""
    kinds = [("encoder", False)] * sizes["encoder_layers"]
    kinds += [("decoder", True), ("decoder", False)] * sizes["decoder_layers"]
    if len(flow.attentions) != len(kinds):
        raise Unexpected(f"it has {len(flow.attentions)} attentions, not {len(kinds)}")
    masks = flow.masks(blank_inputs(graph, _PROBED, 1))
    for node, mask, (stack, causal) in zip(flow.attentions, masks, kinds, strict=True):
        heads = sizes[f"{stack}_attention_heads"]
        if (found := node.attributes.get("num_heads", heads)) != heads:
            raise Unexpected(f"{node} has {found} heads, not {heads}")
        scale = (sizes["d_model"] // heads) ** -0.5
        if not math.isclose(node.attributes.get("scale") or scale, scale, rel_tol=1e-3):
            raise Unexpected(f"the scale of {node} is not {scale:.4g}")
        node.require(do_rotary=0)
        if not (is_causal(mask) if causal else mask.all()):
            raise Unexpected(f"{node} {'is not causal' if causal else 'hides positions'}")
