"""Tiny random models that pool, saved by sentence-transformers, and their GGUF and ONNX twins."""

import json
import re

import gguf
import torch
import transformers
from safetensors.numpy import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support.gguf_files import finish
from tests.support.tiny import HYBRIDS

LETTERS = "abcdefghijklmnopqrstuvwxyz0123456789"
TOKENS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *LETTERS, *",.:?!"]
TOKENS += [*(f"##{letter}" for letter in LETTERS), "yes", "no"]
TEXTS = ["a fox", "The Quick brown föx, jumps! " * 5, "", "x" * 63, "what is 2 and 2?"]
PROMPTS = {"query": "find: ", "document": "text: "}

_SIZES = {"vocab_size": len(TOKENS), "hidden_size": 64, "intermediate_size": 96}
_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 200}
_SIZES |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
_DECODER = {"num_key_value_heads": 1, "head_dim": 32}
_OWN = {
    "distilbert": {"hidden_dim": 96},
    "modernbert": {"num_hidden_layers": 3, "local_attention": 16, "global_attn_every_n_layers": 2}
    | {"cls_token_id": 0, "sep_token_id": 2, "classifier_pooling": "mean"},
    "qwen3": _DECODER,
    "gemma3_text": HYBRIDS["gemma3"][1] | _DECODER | {"use_bidirectional_attention": True},
}
_DENSE = [{"out_features": 96, "bias": False}, {"in_features": 96, "bias": False}]
# By name: the model's type, how it pools, and its dense layers.
EMBEDDERS = {
    "bert": (
        "bert",
        ("cls", "max", "mean_sqrt_len_tokens", "weightedmean"),
        [{"in_features": 256}],
    ),
    "xlm-roberta": ("xlm-roberta", "mean", []),
    "mpnet": ("mpnet", "mean", []),
    "modernbert": ("modernbert", "cls", []),
    "nomic": ("nomic_bert", "mean", []),
    "qwen3": ("qwen3", "lasttoken", []),
    "gemma": ("gemma3_text", "mean", [its | {"activation_function": None} for its in _DENSE]),
}


def _randomized(model):
    with torch.no_grad():
        for name, weight in model.named_parameters():
            mean = weight.mean().item() * ("norm" in name.lower() or "_ln" in name)
            weight.normal_(mean, 0.3 if weight.ndim == 1 else 1.5 * weight.shape[1] ** -0.5)
    return model


def save_base(folder, family, kind=transformers.AutoModel, **more):
    torch.manual_seed(0)
    sizes = json.loads(json.dumps(_SIZES | _OWN.get(family, {})))
    config = transformers.AutoConfig.for_model(family, **sizes | more)
    _randomized(kind.from_config(config)).save_pretrained(folder)
    if family == "gemma3_text":  # which would save the window that it has halved
        saved = json.loads((path := folder / "config.json").read_text())
        path.write_text(json.dumps(saved | {"sliding_window": sizes["sliding_window"]}))
    tokenizer = Tokenizer(models.WordPiece({t: n for n, t in enumerate(TOKENS)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    named = {f"{token[1:-1].lower()}_token": token for token in TOKENS[:5]}
    inputs = ["input_ids", "attention_mask"] + ["token_type_ids"] * (family == "bert")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_max_length=160, model_input_names=inputs, **named
    ).save_pretrained(folder)
    return folder


def save_embedder(folder, name, mode=None):
    family, usual, layers = EMBEDDERS[name]
    base = modules.Transformer(str(save_base(folder / "base", family)))
    pooling = modules.Pooling(64, mode or usual, include_prompt=name != "mpnet")
    square = {"in_features": 64, "out_features": 64}
    dense = [_randomized(modules.Dense(**square | its)) for its in layers if not mode]
    steps = [base, pooling, *dense] + [modules.Normalize()] * (name != "xlm-roberta")
    SentenceTransformer(modules=steps, prompts=PROMPTS).save(str(folder), create_model_card=False)
    return folder


def save_classifier(folder, family, labels, **more):
    kind, named = transformers.AutoModelForSequenceClassification, dict(enumerate(labels))
    return save_base(folder, family, kind, id2label=named, **more)


def save_yes_or_no(folder):
    """A reranker of Qwen3's kind."""
    base = save_base(folder / "base", "qwen3", transformers.AutoModelForCausalLM)
    (base / "chat_template.jinja").write_text(
        "[CLS]query: {{ messages[-2].content }} document: {{ messages[-1].content }}[SEP]?"
    )
    CrossEncoder(str(base)).save(str(folder), create_model_card=False)
    return folder


def export_onnx(folder, target, kind=transformers.AutoModel):
    """By torch, in Optimum's layout."""
    model = kind.from_pretrained(folder, attn_implementation="eager")
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * (
        model.config.model_type == "bert"
    )
    output = "last_hidden_state" if kind is transformers.AutoModel else "logits"

    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            return self.model(**dict(zip(names, inputs, strict=True)))[output]

    target.parent.mkdir(exist_ok=True)
    ones = torch.ones(2, 9, dtype=torch.long)
    torch.onnx.export(
        Plain().eval(),
        (7 * ones, ones.tril(6), 0 * ones)[: len(names)],
        target,
        input_names=names,
        output_names=[output],
        dynamic_axes={name: {0: "batch", 1: "tokens"} for name in names},
        dynamo=False,
    )
    return target


_ARCHITECTURES = {"nomic_bert": "nomic-bert", "modernbert": "modern-bert", "xlm-roberta": "bert"}
_ARCHITECTURES |= {"gemma3_text": "gemma-embedding", "distilbert": "bert"}


def save_pooling_gguf(folder, path, pooling):
    """With the tensors' names of the gguf package."""
    config = json.loads((folder / "config.json").read_text())
    name = _ARCHITECTURES.get(family := config["model_type"], family)
    writer, tensors = gguf.GGUFWriter(path, name), load_file(folder / "model.safetensors")
    writer.add_context_length(160)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(96)
    writer.add_block_count(layers := config.get("n_layers") or config["num_hidden_layers"])
    writer.add_head_count(2)
    writer.add_pooling_type(pooling)
    if "rms_norm_eps" in config:
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_head_count_kv(1)
    else:
        writer.add_layer_norm_eps(config.get("norm_eps", 1e-12))
        writer.add_causal_attention(False)
    if ropes := config.get("rope_parameters"):
        writer.add_rope_freq_base(ropes.get("full_attention", ropes)["rope_theta"])
    if family == "modernbert":
        writer.add_sliding_window(config["local_attention"])
        writer.add_sliding_window_pattern(2)
    if family == "xlm-roberta":
        key = next(key for key in tensors if "position_embeddings" in key)
        tensors[key] = tensors[key][2:]
    key = next((key for key in tensors if "position_embeddings" in key), None)
    tensors |= {key: tensors[key][:160]} if key else {}
    writer.add_tokenizer_model("bert")
    writer.add_token_list([t if "[" in t else t[2:] if "#" in t else f"▁{t}" for t in TOKENS])
    writer.add_token_types([3 if "[" in token else 1 for token in TOKENS])
    writer.add_token_type_count(2)
    for role, id in {"bos": 0, "pad": 1, "sep": 2, "eos": 2, "unk": 3, "mask": 4}.items():
        getattr(writer, f"add_{role}_token_id")(id)
    architecture = next(arch for arch, its in gguf.MODEL_ARCH_NAMES.items() if its == name)
    names = gguf.get_tensor_name_map(architecture, layers)
    for key, values in tensors.items():
        bare = re.sub(
            r"^(\w*berta?|model)\.", "", re.sub(r"^classifier(?=.[wb])", r"\g<0>.out_proj", key)
        )
        found = (names.get_name(its, (".weight", ".bias")) for its in (bare, f"model.{bare}"))
        if not bare.startswith("pooler."):  # as llama.cpp's converter drops it
            writer.add_tensor(next(filter(None, found)), values)
    finish(writer)
    return path
