"""How a GGUF's model pools: its pooling type, its head, and the template of a reranker."""

import json
import logging
import re
from dataclasses import replace
from typing import Any, Literal

from gguf import PoolingType

from jaxinfer.converters.gguf.blocks import weight_of
from jaxinfer.converters.gguf.header import Header
from jaxinfer.converters.pooling import Head, score_row
from jaxinfer.converters.text_files import TextAssets
from jaxinfer.converters.tokenizers import BERT_FRAMES, ROBERTA_FRAMES, frame_texts, parsed
from jaxinfer.errors import ModelError

log = logging.getLogger(__name__)

BIDIRECTIONAL = "bert", "nomic-bert", "modern-bert", "gemma-embedding"
HEAD_TENSORS = re.compile(r"(cls|cls\.norm|cls\.output|dense_[23]|output)\.(weight|bias)")

_MODES = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}
_Type = Literal[0, 1, 2, 3, 4]


def read_head(header: Header, own: str) -> Head | None:
    """None for a model that generates. As in llama.cpp's server, embeddings are normalized."""
    kind, head = header.get(f"{own}.pooling_type", _Type, 0), Head()
    if own not in BIDIRECTIONAL and not (own == "qwen3" and kind):
        return None
    if kind == PoolingType.RANK or "cls.output.weight" in header.tensors:
        (_yes_or_no if own == "qwen3" else _classifier)(header, own, head)
    else:
        if not kind:
            log.warning("%s names no pooling, so it takes the mean: see pooling.mode", header.path)
        head.fields = {"modes": [_MODES.get(kind, "mean")], "normalizes": True}
        for name in filter(lambda n: f"{n}.weight" in header.tensors, ("dense_2", "dense_3")):
            _add_layer(header, head, name)
        if own == "gemma-embedding" and not head.weights:
            log.warning("%s lacks its model's dense layers, so its vectors differ", header.path)
    head.fields["template_variables"] = "{}" if _rerank_template(header) else None
    return head


def for_pooling(header: Header, text: TextAssets) -> TextAssets:
    """Its tokenizer then puts the special tokens around a text and a pair, as a hub's does."""
    if not text.tokenizer_json:
        return text
    tokenizer, kind = parsed(text.tokenizer_json), header.get("tokenizer.ggml.model", str)
    spelt = text.special_tokens.get("sep_token", "")
    sep = tokenizer.token_to_id(spelt) if spelt else text.closing_token_id
    ids = {"cls": text.bos_token_id, "sep": sep if kind == "bert" else text.closing_token_id}
    has_segments = kind == "bert" or header.get("general.architecture", str) == "modern-bert"
    named = {name: id for name, id in ids.items() if id is not None}
    single, pair = (
        " ".join(word for word in frame.split() if "$" in word or word.split(":")[0] in named)
        for frame in (BERT_FRAMES if has_segments else ROBERTA_FRAMES)
    )
    frame_texts(tokenizer, single, pair, named)
    template = _rerank_template(header)
    return replace(text, tokenizer_json=tokenizer.to_str(), chat_template=template)


def _rerank_template(header: Header) -> str | None:
    """As a chat template, of the query and the document."""
    if not (written := header.get("tokenizer.chat_template.rerank", str, None)):
        return None
    filled = {"{query}": "messages[-2].content", "{document}": "messages[-1].content"}
    parts = re.split(r"(\{query\}|\{document\})", written)
    return "".join(f"{{{{ {filled.get(p) or json.dumps(p, ensure_ascii=False)} }}}}" for p in parts)


def _add_layer(header: Header, head: Head, name: str, **fields: Any) -> None:
    if f"{name}.weight" not in header.tensors:
        raise ModelError(
            f"{header.path} lacks the tensor {name}.weight of its head, without which its scores "
            "would be wrong: use the model's safetensors"
        )
    layers, modules = head.fields.setdefault("layers", []), {"linear": name, "norm": f"{name}.norm"}
    for ours, theirs in modules.items():
        for leaf in (its for its in ("weight", "bias") if f"{theirs}.{its}" in header.tensors):
            stored = header.tensors[f"{theirs}.{leaf}"]
            head.weights[f"pooler.layers.{len(layers)}.{ours}.{leaf}"] = weight_of(stored)
    shape = header.tensors[f"{name}.weight"].shape
    width, bias = shape[0] if shape[1:] else 1, f"{name}.bias" in header.tensors
    layers.append({"width": width, "bias": bias} | fields)


def _classifier(header: Header, own: str, head: Head) -> None:
    """DistilBERT's files do not name its ReLU, but it alone has no table of segments."""
    is_distilled = own == "bert" and "token_types.weight" not in header.tensors
    usual = PoolingType.CLS, "relu" if is_distilled else "tanh"
    usual = (PoolingType.MEAN, "gelu") if own == "modern-bert" else usual
    mode = header.get(f"{own}.classifier.pooling_type", Literal[1, 2, 3], usual[0])
    dense: dict[str, Any] = {
        "activation": header.get(f"{own}.classifier.activation", str, usual[1])
    }
    if "cls.norm.weight" in header.tensors:
        epsilon = header.get(f"{own}.attention.layer_norm_epsilon", float, None)
        dense["norm_epsilon"] = epsilon or header.get(
            f"{own}.attention.layer_norm_rms_epsilon", float
        )
        dense["norm_bias"] = "cls.norm.bias" in header.tensors
    _add_layer(header, head, "cls", **dense)
    _add_layer(header, head, "cls.output")
    width = head.fields["layers"][-1]["width"]
    labels = header.get(f"{own}.classifier.output_labels", list[str], None)
    if len(labels := labels or [f"LABEL_{n}" for n in range(min(width, 2**16))]) != width:
        raise ModelError(f"{header.path} has {len(labels)} labels for {width} outputs")
    head.fields |= {"modes": [_MODES[mode]], "labels": labels}


def _yes_or_no(header: Header, own: str, head: Head) -> None:
    _add_layer(header, head, "cls.output")
    if header.get(f"{own}.classifier.output_labels", list[str], []) != ["yes", "no"]:
        raise ModelError(f"{header.path} ranks by other labels than yes and no")
    head.weights = {name: score_row(weight, (0, 1)) for name, weight in head.weights.items()}
    head.fields = {
        "modes": ["lasttoken"],
        "layers": [{"width": 1, "bias": False}],
        "labels": ["yes"],
    }
