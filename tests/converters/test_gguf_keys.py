"""Every key and tensor that the `gguf` package knows acts, is harmless, or is refused by name."""

from dataclasses import replace
from fnmatch import fnmatchcase

import gguf
import pytest
import tokenizers

import jaxinfer
from jaxinfer.config import Options
from jaxinfer.converters.gguf import keys, reader
from jaxinfer.converters.gguf.architectures import ARCHITECTURES
from jaxinfer.converters.gguf.config import read_config
from jaxinfer.converters.gguf.header import Header, read_header
from jaxinfer.converters.gguf.projectors import qwen
from jaxinfer.converters.gguf.projectors.file import Projector
from jaxinfer.converters.gguf.rope import ROPE_TABLES
from jaxinfer.converters.gguf.vocabulary import read_vocabulary
from jaxinfer.frontend.params import sampling_params
from jaxinfer.text.tokenizer import Tokenizer
from tests.support.gguf_files import save_gguf

# By the reason. @ stands for the architecture.
HARMLESS = {
    "they only describe the file": """
        general.quantization_version general.file_type general.name general.author general.version
        general.organization general.finetune general.basename general.description general.url
        general.quantized_by general.size_label general.license* general.doi general.uuid
        general.repo_url general.source.* general.base_model.* general.dataset.* general.tags
        general.languages imatrix.* @.tensor_data_layout @.rope.scaling.finetuned
        tokenizer.chat_templates tokenizer.huggingface.json clip.has_*
    """,
    "the shapes of the tensors must agree with them": """
        @.vocab_size @.attention.value_length @.attention.key_length_swa
        @.attention.value_length_swa @.n_deepstack_layers clip.vision.feed_forward_length
        clip.vision.projection_dim clip.vision.image_size
    """,
    "they shape embeddings and labels, not logits: see tests/pooling": """
        @.pooling_type @.embedding_length_out @.classifier.output_labels @.{dense}_feat_in
        @.{dense}_feat_out
    """,
    "they tune what another key turns on, or what general.type refuses": """
        general.sampling.mirostat_tau general.sampling.mirostat_eta @.expert_group_used_count
        adapter.*
    """,
    "only infilling, ranking and other kinds of tokenizer use them": """
        tokenizer.ggml.fim_pre_token_id tokenizer.ggml.fim_suf_token_id
        tokenizer.ggml.fim_mid_token_id tokenizer.ggml.prefix_token_id
        tokenizer.ggml.suffix_token_id tokenizer.ggml.middle_token_id tokenizer.ggml.add_sep_token
        tokenizer.ggml.token_type_count tokenizer.ggml.remove_extra_whitespaces
        tokenizer.ggml.precompiled_charsmap tokenizer.rwkv.world
    """,
    "each tower fixes it, whatever the converter writes": """
        clip.vision.attention.layer_norm_epsilon
    """,
    "llama.cpp's converter writes what the family implies, or what the tensors show": """
        @.decoder_start_token_id @.rope.scaling.yarn_ext_factor clip.audio.*
    """,
    "llama.cpp reads them only for architectures and towers that we refuse": """
        @.activation_sparsity_scale @.altup.* @.attention.clamp_kqv @.attention.decay_lora_rank
        @.attention.gate_lora_rank @.attention.group_norm_epsilon @.attention.group_norm_groups
        @.attention.iclr_lora_rank @.attention.indexer.* @.attention.max_alibi_bias
        @.attention.output_scale @.attention.temperature_length
        @.attention.value_residual_mix_lora_rank @.attn_logit_softcapping @.convnext.*
        @.expert_chunk_feed_forward_length @.expert_group_scale @.experts_per_group
        @.features_length @.interleave_moe_layer_step @.kda.head_dim @.posnet.*
        @.rescale_every_n_layers @.rope.scaling.alpha @.router_logit_softcapping @.ssm.dt_b_c_rms
        @.swiglu_clamp_exp @.swiglu_clamp_shexp @.swin_norm @.time_decay_extra_dim
        @.time_mix_extra_dim @.token_shift_count @.use_parallel_residual @.wkv.head_size
        clip.vision.preproc_max_tiles clip.vision.preproc_min_tiles clip.vision.sam.*
        clip.vision.wa_layer_indexes diffusion.shift_logits xielu.*
    """,
}
# The file's own structure, and what depends on the tower or on a tokenizer that `tiny` lacks.
TESTED_ELSEWHERE = """
    general.alignment split.* clip.projector_type clip.vision.projector_type clip.use_gelu
    clip.use_silu @.rope.dimension_sections tokenizer.chat_template.{name}
    clip.vision.preproc_image_size clip.vision.projector.scale_factor
"""


def constants(group):
    for name, value in vars(group).items():
        if isinstance(value, type):
            yield from constants(value)
        elif name.isupper():
            yield value.replace("{arch}", "@")


@pytest.fixture(scope="module")
def header(tiny, tmp_path_factory):
    return read_header(save_gguf(tiny, tmp_path_factory.mktemp("keys") / "model.gguf"))


@pytest.fixture
def read(header, monkeypatch):
    """Reads the tiny llama with more keys and tensors."""

    def read(metadata, tensors=()):
        more = dict.fromkeys(tensors, header.tensors["output_norm.weight"])
        edited = Header(header.path, header.metadata | metadata, header.tensors | more)
        monkeypatch.setattr(reader, "read_whole_header", lambda _: edited)
        return reader.read_gguf(header.path)

    return read


def keys_that_we_look_at(header, monkeypatch):
    asked, get = set(), Header.get

    def noting(self, key, kind, *default):
        asked.add(key)
        return get(self, key, kind, *default or [[1] if kind == list[int] else 1])

    monkeypatch.setattr(Header, "get", noting)
    reader.read_gguf(header.path)
    read_vocabulary(replace(header, metadata=header.metadata | {"tokenizer.ggml.model": "llama"}))
    qwen._fields(projector := Projector(header, header, "vision"))
    projector.sizes()
    for name in ARCHITECTURES:
        read_config(
            replace(header, metadata=header.metadata | {f"{name}.expert_gating_func": 2}), name
        )
        asked |= {key for key, _, _ in keys._limits(header, name)}
    owners = {*ARCHITECTURES, "llama"}
    return {f"@.{key.partition('.')[2]}" if key.split(".")[0] in owners else key for key in asked}


def test_every_key_of_the_gguf_package_is_looked_at_or_harmless(header, monkeypatch):
    patterns = " ".join([*HARMLESS.values(), TESTED_ELSEWHERE]).split()
    others = set(constants(gguf.Keys)) - keys_that_we_look_at(header, monkeypatch)
    unlisted = [key for key in others if not any(fnmatchcase(key, p) for p in patterns)]
    assert sorted(unlisted) == []


@pytest.mark.parametrize(
    ("key", "neutral", "value"),
    [
        ("prism.hadamard.version", 0, 1),
        ("prism.hadamard.tied_output", False, True),
        ("llama.attention.causal", True, False),
        ("llama.expert_group_count", 1, 4),
        ("llama.rope.section_order", "tyxz", "zyxt"),
    ],
)
def test_a_key_that_cannot_act_is_refused_by_name_unless_it_is_neutral(read, key, neutral, value):
    assert read({key: neutral, "invented.key": 7}).info == read({}).info
    with pytest.raises(jaxinfer.Error, match=f"{key} asks for"):
        read({key: value})


def test_a_file_that_is_no_model_says_what_it_is(read):
    for kind, message in [("adapter", "a LoRA adapter"), ("mmproj", r"as model\.mmproj")]:
        with pytest.raises(jaxinfer.Error, match=message):
            read({"general.type": kind})


def test_every_other_tensor_of_the_architecture_is_refused_by_name(header, read):
    known = (
        gguf.TENSOR_NAMES[kind].format(bid=0) for kind in gguf.MODEL_TENSORS[gguf.MODEL_ARCH.LLAMA]
    )
    others = {f"{name}.weight" for name in known} - header.tensors.keys() - ROPE_TABLES.keys()
    assert others
    for name in [*others, "output.bias", "blk.0.ffn_down.scale"]:
        with pytest.raises(jaxinfer.Error, match=name):
            read({}, [name])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"top_k": 20}, (1.0, 20, None)),
        ({"top_p": 0.5}, (1.0, None, 0.5)),
        ({"min_p": 0.1}, (1.0, None, None)),
        ({"top_k": 0, "top_p": 1.0}, (None, 0, 1.0)),
        ({"top_k": 20, "temp": 0.0}, (0.0, 20, None)),
        (
            {"top_k": 20, "top_p": 0.5, "temp": 0.5, "sequence": "top-p;temperature"},
            (0.5, None, 0.5),
        ),
    ],
)
def test_a_recommended_filter_means_sampling(read, given, expected):
    found = read({f"general.sampling.{key}": value for key, value in given.items()}).info.generation
    assert (found.temperature, found.top_k, found.top_p) == expected


def test_the_reach_of_the_penalties_is_a_default(read):
    model = read({"general.sampling.penalty_last_n": 8}).info.generation
    assert sampling_params(Options(), model, 1).repeat_last_n == 8
    assert sampling_params(Options(repeat_last_n=0), model, 1).repeat_last_n == 0


def test_samplers_that_we_lack_are_kept_by_name_unless_they_are_off(read):
    xtc, mirostat = "general.sampling.xtc_probability", "general.sampling.mirostat"
    assert read({xtc: 0.5, mirostat: 2}).info.generation.unsupported == (mirostat, xtc)
    off = {xtc: 0.5, "general.sampling.xtc_threshold": 0.6, mirostat: 0}
    assert not read(off).info.generation.unsupported


def test_the_tokenizers_keys_act(read):
    bundle = read(
        {
            "tokenizer.ggml.suppress_tokens": [5, 99_999],
            "tokenizer.ggml.normalizer.nfc": True,
            "tokenizer.ggml.normalizer.lowercase": True,
            "tokenizer.chat_template.tool_use": "FOR TOOLS",
        }
    )
    assert bundle.info.generation.banned_token_ids == (5,)
    assert "FOR TOOLS" in bundle.chat_template
    tokenizer = Tokenizer(bundle.tokenizer_json)
    assert tokenizer.decode(tokenizer.encode("E\u0301")) == "é"


def test_sentencepiece_has_its_usual_ids_and_may_prefix_only_the_first_text(data):
    header = read_header(data / "vocab" / "ggml-vocab-llama-spm.gguf")
    kept = {key: value for key, value in header.metadata.items() if not key.endswith("_token_id")}
    first = {"tokenizer.ggml.metaspace.prepend_scheme": "first"}
    assets = read_vocabulary(replace(header, metadata=kept | first))
    assert (assets.bos_token_id, assets.generation.eos_token_ids) == (1, (2,))
    pieces = tokenizers.Tokenizer.from_str(assets.tokenizer_json).encode("Hello</s>Hello").tokens
    assert pieces == ["▁Hello", "</s>", "Hello"]
