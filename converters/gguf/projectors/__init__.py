"""The towers of a GGUF, which are in an `mmproj` file of its own."""

from collections.abc import Callable
from pathlib import Path

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.converters import towers
from jaxinfer.converters.gguf.header import Header, read_header
from jaxinfer.converters.gguf.projectors import gemma4, pixtral, qwen, siglip
from jaxinfer.converters.gguf.projectors.file import Found, Projector
from jaxinfer.errors import ModelError
from jaxinfer.models.registry import find_family
from jaxinfer.models.tower import MODALITIES

# By the type of projector, our kind of tower and what reads it.
_KINDS: dict[str, tuple[str, Callable[[Projector], Found]]] = {
    "qwen2.5vl_merger": ("qwen2.5", qwen.read),
    "qwen3vl_merger": ("qwen3", qwen.read),
    "idefics3": ("idefics3", siglip.read_smol),
    "gemma3": ("gemma3", siglip.read_gemma),
    "pixtral": ("pixtral", pixtral.read),
    "gemma4v": ("gemma4 vision", gemma4.read_vision),
    "gemma4a": ("gemma4 audio", gemma4.read_audio),
    "gemma4uv": ("gemma4 pixels", gemma4.read_pixels),
    "gemma4ua": ("gemma4 samples", gemma4.read_samples),
}
# The GGUFs of the families that have these call themselves by another's name.
_ALSO_FOR = {
    "llama": ("idefics3", "pixtral"),
    "ministral3": ("pixtral",),
    "gemma4": ("gemma4 pixels", "gemma4 samples"),
}


def with_projector(bundle: Bundle, model: Header, path: Path) -> Bundle:
    header, family = read_header(path), find_family(bundle.info.family)
    wanted = {family.tower, family.audio_tower, *_ALSO_FOR.get(family.name, ())}
    for modality in MODALITIES:
        try:
            name = header.get(f"clip.{modality}.projector_type", str, None)
            if not name and modality == "audio":
                continue
            name = name or header.get("clip.projector_type", str)
            if name not in _KINDS or _KINDS[name][0] not in wanted:
                raise ModelError(f"{path} is a {name} projector, which is not for {family.name}")
            kind, read = _KINDS[name]
            fields, weights, names = read(Projector(header, model, modality))
            config = towers.configure(kind, fields, path)
            bundle = towers.with_tower(
                bundle, config, towers.match_tower(path, config, weights, names)
            )
        except ModelError as error:
            bundle = towers.without_tower(bundle, modality, error)
    return bundle
