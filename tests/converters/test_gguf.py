import json
import struct

import gguf
import numpy as np
import pytest
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import jaxinfer
from jaxinfer.converters.conversion import read_source
from jaxinfer.converters.gguf.blocks import read_tensor, weight_of
from jaxinfer.converters.gguf.header import Stored, read_header
from jaxinfer.converters.gguf.vocabulary import read_vocabulary
from jaxinfer.text.tokenizer import Tokenizer
from tests.models.test_families import CASES, LLAMA3, LONGROPE, YARN, assert_matches, rope
from tests.support.drafters import Mtp
from tests.support.gguf_files import Type, llama_cpp_logits, llama_tokenize, save_gguf, split_gguf
from tests.support.oracle import kl_divergence, load_oracle, random_ids
from tests.support.tiny import BOS, EOS, HYBRIDS, save_tiny

TYPES = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS", "MXFP4"]
TYPES += [f"Q{bits}_K" for bits in range(2, 7)]
# With the bits that each weight is held in.
WIDENED = dict.fromkeys(["IQ1_S", "IQ2_XXS", "IQ3_XXS", "IQ3_S"], 4.3125)
WIDENED |= dict.fromkeys(["IQ1_M", "IQ2_XS", "IQ2_S"], 4.5625) | {"TQ1_0": 2.0625, "TQ2_0": 2.0625}
OTHERS = ["NVFP4"]


def random_blocks(folder, kind, shape):
    stored = Stored(folder / "blocks", "t", kind, shape, 0)
    data = np.random.default_rng(0).integers(256, size=(shape[0], stored.row_bytes), dtype=np.uint8)
    data.tofile(stored.path)
    return stored, data


@pytest.mark.parametrize("kind", [Type[name] for name in TYPES], ids=TYPES)
def test_any_bytes_decode_to_the_values_that_the_gguf_package_gives(tmp_path, kind):
    stored, data = random_blocks(tmp_path, kind, (2100, 512))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(read_tensor(stored).decode(), gguf.dequantize(data, kind))
    assert weight_of(stored).info.bytes <= 1.05 * data.size


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random bytes include NaN
@pytest.mark.parametrize("name", WIDENED)
def test_lattices_and_ternary_types_keep_every_value_in_few_bits(tmp_path, name):
    stored, data = random_blocks(tmp_path, Type[name], (300, 512))
    expected = gguf.dequantize(data, Type[name])
    np.testing.assert_array_equal(read_tensor(stored).decode(), expected)
    assert 8 * weight_of(stored).info.bytes == WIDENED[name] * expected.size


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", [Type[name] for name in OTHERS], ids=OTHERS)
def test_other_types_are_reencoded_within_an_8_bit_step(tmp_path, kind):
    stored, data = random_blocks(tmp_path, kind, (400, 256))
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, kind).reshape(-1, 32)
        error = np.abs(read_tensor(stored).decode().reshape(-1, 32) - expected).max(axis=1)
    largest = np.abs(expected).max(axis=1)
    plausible = (largest > 1e-2) & (largest < 1e4)
    assert plausible.sum() > 500
    assert (error[plausible] <= largest[plausible] / 120).all()


def of_zero_blocks(folder, kind, monkeypatch):
    """A GGUF in a type that the `gguf` package cannot write."""

    def quantize(values, to):
        shape = gguf.quant_shape_to_byte_shape(values.shape, to)
        return values if to == Type.F32 else np.zeros(shape, np.uint8)

    monkeypatch.setattr(gguf, "quantize", quantize)
    twin = save_tiny(folder / "twin", "llama", hidden_size=256, intermediate_size=256)
    return save_gguf(twin, folder / "model.gguf", kind)


def test_reencoding_comes_with_a_notice(tmp_path, caplog, monkeypatch):
    bundle = read_source(str(of_zero_blocks(tmp_path, Type.NVFP4, monkeypatch)))
    assert bundle.tensors["lm_head.weight"].format.name == "int8-g32"
    assert "(16 of NVFP4). They are re-encoded at 8 bits" in caplog.text


@pytest.mark.parametrize(("kind", "version"), [(Type.IQ2_XS, 3), (Type.TQ1_0, 1)])
def test_only_lattices_need_a_newer_checkpoint(tmp_path, command, monkeypatch, kind, version):
    source, out = of_zero_blocks(tmp_path, kind, monkeypatch), tmp_path / "out"
    assert command("convert", source, out)[0] == 0
    assert json.loads((out / "manifest.json").read_text())["jaxinfer_format"] == version
    assert read_source(str(out)).tensors == read_source(str(source)).tensors


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True}),
        ("llama", {"tie_word_embeddings": True}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32}),
        ("phi3", {}),
        ("gpt2", {}),
    ],
    ids=["llama", "tied", "qwen2", "qwen3", "phi3", "gpt2"],
)
def test_a_gguf_matches_its_safetensors_twin(tmp_path, family, config):
    folder = save_tiny(tmp_path / "twin", family, **config)
    assert_matches(save_gguf(folder, tmp_path / "model.gguf"), load_oracle(folder))


@pytest.mark.parametrize("case", HYBRIDS)
def test_a_hybrid_gguf_matches_its_safetensors_twin(tmp_path, case):
    folder = save_tiny(tmp_path / "twin", HYBRIDS[case][0], **HYBRIDS[case][1])
    assert_matches(save_gguf(folder, tmp_path / "model.gguf"), load_oracle(folder))


@pytest.mark.parametrize("case", HYBRIDS)
def test_llama_cpp_reads_those_twins_as_we_do(tmp_path, case):
    """Its KV is float16, which may now and then tip its choice of an expert."""
    folder = save_tiny(tmp_path / "twin", HYBRIDS[case][0], **HYBRIDS[case][1])
    path = save_gguf(folder, tmp_path / "model.gguf", edit=add_a_merge)
    ids, theirs = llama_cpp_logits(path, "".join(chr(33 + n) for n in random_ids(100, 94)))
    with jaxinfer.load(path, engine={"precision": "exact"}) as llm:
        assert np.median(kl_divergence(theirs, llm.logits(ids))) < 1e-4


def join(writer, joined, *parts, axis=0):
    tensors = writer.tensors[0]
    for block in {name.removesuffix(parts[0]) for name in tensors if name.endswith(parts[0])}:
        values = [tensors.pop(block + part).tensor for part in parts]
        writer.add_tensor(block + joined, np.concatenate(values, axis))


def test_the_predictor_and_joined_tensors_are_those_of_the_twin(tmp_path):
    def join_all(writer):
        join(writer, "attn_qkv_gate.weight", "attn_qkv.weight", "attn_gate.weight")
        join(writer, "ssm_beta_alpha.weight", "ssm_beta.weight", "ssm_alpha.weight")
        join(writer, "gate_up_exps.weight", "gate_exps.weight", "up_exps.weight", axis=1)

    family, config = HYBRIDS["qwen3_5_moe"]
    Mtp(folder := save_tiny(tmp_path / "twin", family, **config))
    actual = dict(
        read_source(str(save_gguf(folder, tmp_path / "a.gguf", edit=join_all))).read_tensors()
    )
    expected = dict(read_source(str(folder)).read_tensors())
    assert "mtp.layers.0.mlp.experts.up_proj.weight" in expected
    for name in (name for name in expected if "out_proj" not in name):  # whose columns are shuffled
        np.testing.assert_allclose(
            actual[name].decode(), expected[name].decode(), 1e-6, 0, False, name
        )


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


@pytest.mark.parametrize("own", [None, 0.9])
def test_attn_factor_multiplies_the_magnitude_of_yarn(tmp_path, own):
    magnitude = 1.25 * (own or 1 + 0.1 * np.log(4))
    folder = save_tiny(tmp_path / "twin", "qwen2", **rope(**YARN, attention_factor=magnitude))

    def edit(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(4.0)
        writer.add_rope_scaling_orig_ctx_len(128)
        writer.add_rope_scaling_attn_factors(1.25)
        if own:
            writer.add_rope_scaling_yarn_attn_factor(own)

    ours = read_source(str(save_gguf(folder, tmp_path / "model.gguf", edit=edit))).info.config
    theirs = read_source(str(folder)).info.config
    assert ours["rope"] == pytest.approx(theirs["rope"])


def test_attn_factor_also_acts_on_linear_and_plain_rope(tmp_path):
    """Gemma 3 has both."""
    oracle = load_oracle(
        folder := save_tiny(tmp_path / "twin", "gemma3_text", **HYBRIDS["gemma3"][1])
    )
    for kind in ("full", "sliding"):
        setattr(oracle.model.rotary_emb, f"{kind}_attention_attention_scaling", 1.25)
    path = save_gguf(
        folder, tmp_path / "a.gguf", edit=lambda w: w.add_rope_scaling_attn_factors(1.25)
    )
    assert_matches(path, oracle)


def test_longrope_arrives_as_two_tensors(tmp_path):
    oracle = load_oracle(save_tiny(tmp_path / "twin", "phi3", **CASES["phi3 longrope"][1]))

    def edit(writer):
        for name in ("short", "long"):
            writer.add_tensor(f"rope_factors_{name}.weight", np.float32(LONGROPE[f"{name}_factor"]))
        writer.add_rope_scaling_orig_ctx_len(64)
        writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS["longrope"](oracle.config)[1])
        writer.add_sliding_window(0)

    assert_matches(save_gguf(tmp_path / "twin", tmp_path / "model.gguf", edit=edit), oracle)


def test_a_split_file_loads_from_any_part_and_names_a_missing_one(tiny, tmp_path):
    parts = split_gguf(save_gguf(tiny, tmp_path / "whole.gguf"), tmp_path / "parts", 8)
    assert len(parts) == 3
    assert_matches(parts[0], load_oracle(tiny))
    assert read_source(str(parts[2])).info == read_source(str(parts[0])).info
    parts[1].unlink()
    with pytest.raises(jaxinfer.Error, match=f"{parts[1].name} is missing"):
        jaxinfer.load(parts[0])
    with pytest.raises(jaxinfer.Error, match=r"must end like -00001-of-00003\.gguf"):
        jaxinfer.load(parts[0].rename(tmp_path / "renamed.gguf"))


def test_the_eos_flag_closes_bare_text(tiny, llm, tmp_path):
    path = save_gguf(tiny, tmp_path / "model.gguf", edit=lambda w: w.add_add_eos_token(True))
    with jaxinfer.load(path, engine={"precision": "exact"}) as closing:
        out = closing.generate("hi", chat=False, max_tokens=4)
    expected = llm.generate([*llm.tokenizer.encode("hi"), EOS], max_tokens=4, cache_salt="gguf")
    assert (out.token_ids, out.usage) == (expected.token_ids, expected.usage)


def test_the_tokenizer_template_and_bos_come_from_the_file(tiny, llm, tmp_path):
    path = save_gguf(tiny, tmp_path / "MODEL.GGUF", edit=lambda w: w.add_add_bos_token(True))
    ids = llm.tokenizer.encode("<|turn|>user: hé</s><|turn|>assistant: ")
    expected = llm.generate([BOS, *ids], max_tokens=8, cache_salt="cold")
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


def test_phi3_tokens_swallow_the_space_after_them_as_in_llama_cpp(data):
    path, text = data / "vocab" / "ggml-vocab-phi-3.gguf", "<s><|user|>\nHi<|end|>\n<|assistant|>\n"
    ours = Tokenizer(read_vocabulary(read_header(path)).tokenizer_json)
    assert ours.encode(text) == llama_tokenize(path, text)[0]


def test_pre_tokenizers_go_by_name(tiny, tmp_path):
    with jaxinfer.load(save_gguf(tiny, tmp_path / "a.gguf", pre="deepseek-r1-qwen")) as llm:
        assert llm.tokenizer.decode(llm.tokenizer.encode("a 12")) == "a 12"
    with pytest.raises(jaxinfer.Error, match="pre-tokenizer 'invented' is not supported"):
        jaxinfer.load(save_gguf(tiny, tmp_path / "b.gguf", pre="invented"))


def with_offset(data, offset):
    at = data.index(b"output_norm.weight") + len("output_norm.weight") + 16
    return data[:at] + struct.pack("<Q", offset) + data[at + 8 :]


def with_type(data, number):
    at = data.index(b"output_norm.weight") + len("output_norm.weight") + 12
    return data[:at] + struct.pack("<I", number) + data[at + 4 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: with_type(data, max(Type) + 1), r"gguf: output_norm.weight has .* is newer"),
        (lambda data: with_type(data, 31), r"gguf: output_norm.weight has .* has retired"),
        (lambda data: with_type(data, 2**31), "damaged: a tensor has the type"),
        (lambda data: data[:-100], "truncated.*tensors end at"),
        (lambda data: data[:300], "truncated.*inside its header"),
        (lambda data: b"", "not a GGUF"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "count of"),
        (lambda data: data[:24] + struct.pack("<Q", 2**60) + data[32:], "inside its header"),
        (lambda data: with_offset(data, 2**62), "tensors end at"),
        (lambda data: data.replace(b"llama", b"mamba"), "architecture 'mamba' is not supported"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"), "lacks .* blk.1.ffn_up"),
    ],
)
def test_a_damaged_file_gets_one_clear_message(tiny, tmp_path, damage, message):
    path = save_gguf(tiny, tmp_path / "model.gguf")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(jaxinfer.Error, match=message):
        jaxinfer.load(path)
