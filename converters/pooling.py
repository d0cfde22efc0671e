"""How a model pools: by sentence-transformers' files, or by the head that its config names."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from jaxinfer.converters.files import read_json, read_text
from jaxinfer.converters.safetensors.shards import list_tensors
from jaxinfer.converters.safetensors.weights import assemble
from jaxinfer.converters.tokenizer_settings import TokenizerSettings
from jaxinfer.converters.watching import is_there
from jaxinfer.converters.weights import Weight
from jaxinfer.errors import ModelError
from jaxinfer.models.family import Family
from jaxinfer.models.task import POOLING, Task

Config = dict[str, Any]

# In the order in which sentence-transformers puts them side by side.
_MODES = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}
_MODES |= {"mean_sqrt_len_tokens": "mean_sqrt_len_tokens", "weightedmean_tokens": "weightedmean"}
_MODES |= {"lasttoken": "lasttoken"}
_OWN_INPUT = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
_UNLIMITED = 2**24  # as a tokenizer's `model_max_length`, or anything above


class _Module(msgspec.Struct):
    type: str
    path: str = ""


@dataclass
class Head:
    fields: Config = field(default_factory=dict)  # of `layers.pooling.Pooling`
    weights: dict[str, Weight] = field(default_factory=dict)  # from other files, by our names
    is_stored: bool = False  # whether its weights are among the model's own instead
    scored_tokens: tuple[int, ...] = ()  # of a reranker: yes, and perhaps no

    def added_to(self, config: Config) -> Config:
        """A decoder then has no head for tokens."""
        tied = {"tie_word_embeddings": True} if "tie_word_embeddings" in config else {}
        return config | tied | {POOLING: self.fields}


def read_head(folder: Path, family: Family, config_json: Config) -> Head | None:
    """None for a model that generates."""
    modules = _modules(folder) if family.classifier else []
    classifies = "ForSequenceClassification" in str(config_json.get("architectures"))
    pools = family.task is Task.POOL or config_json.get("use_bidirectional_attention")
    if not (family.classifier and (modules[1:] or classifies or pools)):
        return None
    try:
        head = Head()
        for module in modules[1:]:
            _add(head, folder, module)
        if classifies and "modes" not in head.fields:
            head = _classifier(family, config_json)
        head.fields |= _settings(folder, config_json)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ModelError(
            f"the sentence-transformers files of {folder} are not valid: {error!r}"
        ) from None
    return head


def score_row(logits: Weight, tokens: tuple[int, ...]) -> Weight:
    """The one row that gives the logit of yes, less that of no."""
    if not all(0 <= token < logits.shape[0] for token in tokens):
        raise ModelError(f"a reranker's tokens {tokens} are not in its vocabulary")
    rows = logits.rows(np.array(tokens))
    return rows.mapped(lambda values: values[:1] - values[1:].sum(axis=0), (1, logits.shape[1]))


def _modules(folder: Path) -> list[_Module]:
    if not is_there(path := folder / "modules.json"):
        return []
    try:
        modules = msgspec.json.decode(read_text(path), type=list[_Module])
    except msgspec.DecodeError as error:
        raise ModelError(f"{path} is not valid: {error}") from None
    if modules and (modules[0].path or not modules[0].type.endswith(".Transformer")):
        raise ModelError(f"{path} begins with {modules[0].type}, and not with its own Transformer")
    return modules


def _add(head: Head, folder: Path, module: _Module) -> None:
    kind, fields = module.type.rpartition(".")[2], head.fields
    if Path(module.path).name != module.path or module.path == "..":
        raise ModelError(f"a module of {folder} is outside it, at {module.path}")
    config = read_json(
        folder / module.path / "config.json", optional=kind in ("Normalize", "Dropout")
    )
    match kind, "modes" in fields, "normalizes" in fields:
        case "Pooling", False, False:
            flagged = [mode for key, mode in _MODES.items() if config.get(f"pooling_mode_{key}")]
            modes = config.get("pooling_mode") or flagged or "mean"
            fields["modes"] = [modes] if isinstance(modes, str) else modes
            fields["pools_prompt"] = config.get("include_prompt", True)
        case "Dense", True, False:
            _require(folder, config, _OWN_INPUT | {"use_residual": False})
            own, layers = folder / module.path, fields.setdefault("layers", [])
            stored = assemble(list_tensors(own), {}).items()
            head.weights |= {f"pooler.layers.{len(layers)}.{name}": its for name, its in stored}
            activation = config.get("activation_function", "Tanh").rpartition(".")[2].lower()
            layers.append(
                {
                    "width": config["out_features"],
                    "activation": activation,
                    "bias": config.get("bias", True),
                }
            )
        case "Normalize", True, _:
            _require(folder, config, _OWN_INPUT)
            fields["normalizes"] = True
        case "LogitScore", False, False:
            tokens = config["true_token_id"], config.get("false_token_id")
            head.scored_tokens = tuple(int(token) for token in tokens if token is not None)
            fields |= {
                "modes": ["lasttoken"],
                "layers": [{"width": 1, "bias": False}],
                "labels": ["yes"],
            }
        case _ if kind != "Dropout":
            raise ModelError(f"{folder} has the module {module.type} where it is not supported")


def _classifier(family: Family, config_json: Config) -> Head:
    assert family.classifier
    named = config_json.get("id2label") or {
        n: f"LABEL_{n}" for n in range(min(config_json.get("num_labels", 2), 2**16))
    }
    labels = [label for _, label in sorted((int(n), label) for n, label in named.items())]
    fields, last = (
        family.classifier(config_json),
        {"width": len(labels), "bias": family.task is Task.POOL},
    )
    is_multi_label = config_json.get("problem_type") == "multi_label_classification"
    more = {
        "layers": [*fields.get("layers", ()), last],
        "labels": labels,
        "is_multi_label": is_multi_label,
    }
    return Head(fields | more, is_stored=True)


def _settings(folder: Path, config_json: Config) -> Config:
    own, whole = (
        read_json(folder / f"{name}.json", optional=True)
        for name in ("sentence_bert_config", "config_sentence_transformers")
    )
    _require(folder, own, dict.fromkeys(["query_length", "document_length", "query_expansion"]))
    processing = dict(own.get("processing_kwargs") or {})
    variables = {"add_generation_prompt": False} | processing.pop("chat_template", {})
    _require(folder, {"processing_kwargs": processing}, {"processing_kwargs": {}})
    tokenizer = TokenizerSettings(folder)
    longest = own.get("max_seq_length") or tokenizer.get("model_max_length", float, 0)
    kind = tokenizer.get("tokenizer_class", str, config_json.get("model_type", "")).lower()
    usual_inputs = ["token_type_ids"] * kind.startswith(("bert", "nomic"))
    activations = (
        whole.get("activation_fn"),
        config_json.get("sentence_transformers", {}).get("activation_fn"),
        config_json.get("sbert_ce_default_activation_function"),
    )
    activation = next(filter(None, activations), "Sigmoid").rpartition(".")[2]
    if activation not in ("Sigmoid", "Identity"):
        raise ModelError(f"{folder} has the activation_fn {activation}, which is not supported")
    return {
        "scores_by_sigmoid": activation == "Sigmoid",
        "longest": int(longest) if 0 < longest < _UNLIMITED else None,
        "dimensions": whole.get("truncate_dim"),
        "prompts": [[name, text or ""] for name, text in (whole.get("prompts") or {}).items()],
        "default_prompt": whole.get("default_prompt_name"),
        "marks_segments": "token_type_ids"
        in tokenizer.get("model_input_names", list, usual_inputs),
        "lowers_case": bool(own.get("do_lower_case")),
        "template_variables": json.dumps(variables)
        if "message" in own.get("modality_config", ())
        else None,
    }


def _require(folder: Path, config: Config, neutral: Mapping[str, Any]) -> None:
    for key, value in neutral.items():
        if config.get(key) not in (None, value):
            raise ModelError(f"a module of {folder} sets {key}, which is not supported")
