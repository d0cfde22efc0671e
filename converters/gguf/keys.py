"""The keys of a GGUF that llama.cpp obeys and jaxinfer cannot, unless their values are neutral.

tests/converters/test_gguf_keys.py lists the keys that are harmless.
"""

from collections.abc import Iterator

from jaxinfer.converters.gguf.header import Header
from jaxinfer.converters.gguf.pooling import BIDIRECTIONAL
from jaxinfer.errors import ModelError

_NOT_MODELS = {
    "adapter": "a LoRA adapter, which jaxinfer takes only as a PEFT folder",
    "mmproj": "a projector: name its language model, and this file as model.mmproj",
    "imatrix": "an importance matrix",
}


def require_model(header: Header) -> None:
    if (kind := header.get("general.type", str, "model")) in _NOT_MODELS:
        raise ModelError(f"{header.path} is {_NOT_MODELS[kind]}")


def refuse_unsupported(header: Header, architecture: str) -> None:
    for key, neutral, asked in _limits(header, architecture):
        require_neutral(header, key, neutral, asked)


def require_neutral(header: Header, key: str, neutral: list[object], asked: str) -> None:
    if key in header.metadata and header.metadata[key] not in neutral:
        raise ModelError(f"{header.path}: {key} asks for {asked}, which is not supported")


def _limits(header: Header, own: str) -> Iterator[tuple[str, list[object], str]]:
    """Each key, its neutral values, and what any other asks for."""
    for key in header.metadata:
        if key.startswith("prism.hadamard."):
            yield key, [False], "a Hadamard rotation of the weights' inputs"
    is_causal = own not in BIDIRECTIONAL
    yield (
        f"{own}.attention.causal",
        [is_causal],
        f"{'' if is_causal else 'no '}attention to later tokens",
    )
    yield f"{own}.moe_every_n_layers", [0], "experts in some layers"
    if own not in ("deepseek2", "glm4moe", "nemotron_h_moe"):
        yield f"{own}.expert_group_count", [0, 1], "routing by groups of experts"
    if own == "deepseek2":
        yield f"{own}.attention.temperature_scale", [0], "queries that grow with their position"
    if own == "granite":
        yield f"{own}.deepstack_mapping", [], "a vision tower's outputs in several layers"
    if own == "glm4moe":
        yield f"{own}.rope.dimension_sections", [], "RoPE on a picture's axes"
    yield f"{own}.rope.section_order", ["tyxz"], "another order of a picture's axes"
    if own in ("lfm2", "lfm2moe"):
        yield f"{own}.attention.sliding_window", [0], "a sliding window in LFM2"
    if own in ("gemma3", "gemma-embedding"):
        widths = [f"{own}.rope.dimension_count", f"{own}.attention.key_length"]
        width = next((header.metadata[key] for key in widths if key in header.metadata), None)
        yield f"{own}.rope.dimension_count_swa", [width], "RoPE of another width in local layers"
