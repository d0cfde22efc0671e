"""A transformers folder as a bundle."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import structs

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.checkpoint.layout import TABLES
from jaxinfer.converters import towers
from jaxinfer.converters.files import read_json, refuse_adapter
from jaxinfer.converters.matching import (
    family_and_config,
    family_of,
    match_predictor,
    match_weights,
    text_name,
)
from jaxinfer.converters.peft import as_weights, read_own_adapter
from jaxinfer.converters.pooling import Head, read_head, score_row
from jaxinfer.converters.safetensors.mlx import as_in_transformers
from jaxinfer.converters.safetensors.shards import Stored, list_tensors
from jaxinfer.converters.safetensors.weights import assemble
from jaxinfer.converters.text_files import read_text_files, with_audio_files
from jaxinfer.converters.weights import Weight, bundle_of, joined
from jaxinfer.errors import ModelError
from jaxinfer.models.family import Family
from jaxinfer.models.names import Names
from jaxinfer.models.tower import ADAPTERS, TowerKind, table

Files = dict[str, Stored]

_METHODS = (None, "fp8", "modelopt", "modelopt_fp4", "compressed-tensors", "gptq", "awq", "mxfp4")
_HEADS = re.compile(r"(pooler|head|lm_head|score)\.")
_FIRST = "pooler.layers.0.linear.weight"
_PREDICTOR = re.compile(r"(model\.)?mtp\.")


def read_safetensors(source: Path) -> Bundle:
    folder = source if source.is_dir() else source.parent
    refuse_adapter(folder)
    files = list_tensors(source)
    config_json = read_json(folder / "config.json")
    return bundle_from(folder, folder, files, config_json, quantization_of(folder, config_json))


def bundle_from(
    folder: Path,
    source: Path,
    files: dict[str, Stored],
    config_json: dict[str, Any],
    quantization: dict[str, Any],
) -> Bundle:
    """The folder has all but the tensors, which messages say that `source` has."""
    files, names = as_in_transformers(files, family_of(config_json))
    files = {names.usual(text_name(name)): tensor for name, tensor in files.items()}
    integers = {n: _integers(files.pop(n)) for n in list(files) if re.search(names.integers, n)}
    shown = {"integers": integers, "tensor_names": list(files)}
    family, config = family_and_config(with_audio_files(folder, config_json) | shown)
    used, predictor, others = sort_tensors(files, family, names, config)
    stored = without_copies(source, assemble(used, quantization), names, config)
    if head := read_head(folder, family, config_json):
        stored, config = _for_pooling(stored, names, head), head.added_to(config)
        predictor, others = {}, []
    shards = [match for name in stored if (match := re.fullmatch(names.tables, name))]
    tables = {f"{TABLES}{m[1]}.{int(m[2] or 0)}": stored.pop(m[0]) for m in shards}
    weights = match_weights(source, family, config, stored, names) | tables
    find = partial(assemble, predictor, quantization)
    weights |= match_predictor(source, family, config, find, family.safetensors_predictor_names)
    text = read_text_files(folder, config_json)
    text = replace(text, generation=structs.replace(text.generation, beam_scoring="transformers"))
    bundle = bundle_of(folder.resolve().name, family, config, weights, text)
    for kind, its in (pair for pair in others if pair[1]):
        try:
            fields = kind.read_config(config_json, towers.processors(folder))
            sizes, found = towers.configure(kind.name, fields, folder), assemble(its, quantization)
            whole = towers.with_tower(
                bundle, sizes, towers.match_tower(source, sizes, found, kind.names)
            )
            if own := family.adapters.get(kind.modality):
                adapter = read_own_adapter(folder, own, files, config_json, whole.info)
                whole = joined(whole, as_weights(adapter), f"{ADAPTERS}{kind.modality}.")
            bundle = whole
        except ModelError as error:
            bundle = towers.without_tower(bundle, kind.modality, error)
    return bundle


def sort_tensors(
    files: Files, family: Family, names: Names, config: dict[str, Any]
) -> tuple[Files, Files, list[tuple[TowerKind, Files]]]:
    """Those of the model itself, for multi-token prediction, and of each tower."""
    unused = f"{names.unused}|{family.spare(config)}" if family.spare else names.unused
    used = {name: tensor for name, tensor in files.items() if not re.search(unused, name)}
    predictor = {n.removeprefix("model."): used.pop(n) for n in list(used) if _PREDICTOR.match(n)}
    return used, predictor, [(kind, _taken(used, kind.stored)) for kind in towers.kinds_of(family)]


def _for_pooling(stored: dict[str, Weight], names: Names, head: Head) -> dict[str, Weight]:
    """With the weights of its pooler, and without any other head."""
    own, logits = dict(head.weights), stored.get(names("lm_head.weight"))
    if head.scored_tokens:
        own[_FIRST] = score_row(logits or stored[names("embed_tokens.weight")], head.scored_tokens)
    if head.is_stored and (score := stored.get("score.weight")):  # a decoder's
        own[_FIRST] = score
    kept = {
        names(f"pooler.layers.{n}.{its}.weight").rpartition(".")[0]
        for n in range(2)
        for its in ("linear", "norm")
    }
    unused = (name for name in stored if _HEADS.match(name))
    dropped = {name for name in unused if not (head.is_stored and name.rpartition(".")[0] in kept)}
    rest = {name: weight for name, weight in stored.items() if name not in dropped}
    return rest | {names(name): weight for name, weight in own.items()}


def _taken(tensors: dict[str, Stored], start: str) -> dict[str, Stored]:
    """Removes those whose names begin so, and gives them by the rest of their names."""
    matches = (re.match(start, name) for name in list(tensors))
    return {m.string[m.end() :]: tensors.pop(m.string) for m in matches if m}


def _integers(stored: Stored) -> Any:
    if stored.size > 2**16:
        raise ModelError(f"{stored.path}: {stored.name} is too long")
    return stored.read().tolist()


def without_copies(
    folder: Path, stored: dict[str, Weight], names: Names, config: dict[str, Any]
) -> dict[str, Weight]:
    """As in transformers, a stored head that differs from the embeddings is used."""
    head, embedding = (names(f"{module}.weight") for module in ("lm_head", "embed_tokens"))
    if embedding.removeprefix(names.prefix) in stored:  # saved from the model without its head
        stored = {n if n == head else names.prefix + n: weight for n, weight in stored.items()}
    for copy, name in names.copies.items():
        if (weight := stored.pop(copy, None)) and not weight.equals(
            stored.setdefault(name, weight)
        ):
            raise ModelError(f"{folder}: {copy} differs from {name}, which is not supported")
    if config.get("tie_word_embeddings") and head in stored:
        if embedding not in stored:  # safetensors' save_model keeps one name of a shared tensor
            stored[embedding] = stored.pop(head)
        elif stored[head].equals(stored[embedding]):
            del stored[head]
        else:
            config["tie_word_embeddings"] = False
    return stored


def quantization_of(folder: Path, config_json: dict[str, Any]) -> dict[str, Any]:
    """Other methods and layouts use the same tensor names for other things."""
    config = config_json.get("quantization_config")
    if not config and (apart := read_json(folder / "quantize_config.json", optional=True)):
        config = {"quant_method": "gptq"} | apart
    if not config and (apart := read_json(folder / "hf_quant_config.json", optional=True)):
        # Older releases of ModelOpt write it only there.
        config = {"quant_method": "modelopt"} | table(apart, "quantization")
    config = config if isinstance(config, dict) else {"quant_method": config}
    if (method := config.get("quant_method")) not in _METHODS:
        raise ModelError(f"{folder} is quantized with {method!r}, which is not supported")
    if config.get("transform_config") or config.get("rotation"):
        raise ModelError(f"{folder} rotates its weights (transform_config), which is not supported")
    if method in ("gptq", "awq"):
        layouts = (config.get(key) for key in ("checkpoint_format", "format", "version"))
        layout = str(next(filter(None, layouts), "gemm" if method == "awq" else "gptq")).lower()
        if layout not in (["gemm"] if method == "awq" else ["gptq", "gptq_v2"]):
            raise ModelError(f"{folder} has {method}'s {layout} layout, which is not supported")
    return config
