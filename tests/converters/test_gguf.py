import struct

import gguf
import numpy as np
import pytest
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import jaxinfer
from jaxinfer.converters.gguf.blocks import read_tensor
from jaxinfer.converters.gguf.header import Stored, read_header
from jaxinfer.converters.gguf.vocabulary import read_vocabulary
from jaxinfer.text.tokenizer import Tokenizer
from tests.models.test_families import LLAMA3, YARN, assert_matches, rope
from tests.support.gguf_files import Type, save_gguf
from tests.support.oracle import load_oracle
from tests.support.tiny import BOS, save_tiny

TYPES = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q6_K"]


@pytest.mark.parametrize("kind", [Type[name] for name in TYPES], ids=TYPES)
def test_any_bytes_decode_to_the_values_that_the_gguf_package_gives(tmp_path, kind):
    stored = Stored(tmp_path / "blocks", "t", kind, (2100, 512), 0)
    data = np.random.default_rng(0).integers(256, size=(2100, stored.row_bytes), dtype=np.uint8)
    data.tofile(stored.path)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(read_tensor(stored).decode(), gguf.dequantize(data, kind))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True}),
        ("llama", {"tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32}),
    ],
    ids=["llama", "tied", "qwen2", "qwen3"],
)
def test_a_gguf_matches_its_safetensors_twin(tmp_path, family, config):
    folder = save_tiny(tmp_path / "twin", family, **config)
    assert_matches(save_gguf(folder, tmp_path / "model.gguf"), load_oracle(folder))


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_a_packed_gguf_matches_its_dequantized_weights(tiny, tmp_path, kind):
    path = save_gguf(tiny, tmp_path / "model.gguf", Type[kind], edit=add_a_merge)
    assert_matches(path, load_oracle(path))


def add_a_merge(writer):
    """transformers cannot open a GGUF that has none."""
    writer.kv_data[0]["tokenizer.ggml.tokens"].value[-1] = "ab"
    writer.add_token_merges(["a b"])


def test_llama3_rope_arrives_as_a_tensor(tmp_path):
    oracle = load_oracle(save_tiny(tmp_path / "twin", "llama", **rope(**LLAMA3)))
    scaled = ROPE_INIT_FUNCTIONS["llama3"](oracle.config)[0].numpy()
    factors = (5000.0 ** -(np.arange(8) / 8) / scaled).astype(np.float32)

    def edit(writer):
        writer.add_tensor("rope_freqs.weight", factors)

    assert_matches(save_gguf(tmp_path / "twin", tmp_path / "model.gguf", edit=edit), oracle)


def test_yarn_arrives_as_keys(tmp_path):
    oracle = load_oracle(save_tiny(tmp_path / "twin", "qwen2", **rope(**YARN)))

    def edit(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(4.0)
        writer.add_rope_scaling_orig_ctx_len(128)

    assert_matches(save_gguf(tmp_path / "twin", tmp_path / "model.gguf", edit=edit), oracle)


def test_the_tokenizer_template_and_bos_come_from_the_file(tiny, llm, tmp_path):
    path = save_gguf(tiny, tmp_path / "MODEL.GGUF", edit=lambda w: w.add_add_bos_token(True))
    ids = llm.tokenizer.encode("<|turn|>user: hé</s><|turn|>assistant: ")
    expected = llm.generate([BOS, *ids], max_tokens=8)
    with jaxinfer.load(path, engine={"precision": "exact"}) as from_gguf:
        out = from_gguf.generate("hé", max_tokens=8)
    assert (out.token_ids, out.usage) == (expected.token_ids, expected.usage)


@pytest.mark.parametrize("name", ["gpt-2", "starcoder", "deepseek-coder", "llama-spm", "phi-3"])
def test_vocabularies_give_the_ids_that_llama_cpp_gives(data, name):
    path = data / "vocab" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(read_vocabulary(read_header(path)).tokenizer_json)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    for text, line in zip(texts[:-1], lines, strict=True):
        ids = [int(token) for token in line.split()]
        assert tokenizer.encode(text) == ids, repr(text)
        assert tokenizer.decode(ids) == text


def test_pre_tokenizers_go_by_name(tiny, tmp_path):
    with jaxinfer.load(save_gguf(tiny, tmp_path / "a.gguf", pre="deepseek-r1-qwen")) as llm:
        assert llm.tokenizer.decode(llm.tokenizer.encode("a 12")) == "a 12"
    with pytest.raises(jaxinfer.Error, match="pre-tokenizer 'invented' is not supported"):
        jaxinfer.load(save_gguf(tiny, tmp_path / "b.gguf", pre="invented"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "truncated.*tensors end at"),
        (lambda data: data[:300], "truncated.*inside its header"),
        (lambda data: b"", "not a GGUF"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "count of"),
        (lambda data: data.replace(b"llama", b"mamba"), "architecture 'mamba' is not supported"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"), "lacks .* blk.1.ffn_up"),
    ],
)
def test_a_damaged_file_gets_one_clear_message(tiny, tmp_path, damage, message):
    path = save_gguf(tiny, tmp_path / "model.gguf")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(jaxinfer.Error, match=message):
        jaxinfer.load(path)
