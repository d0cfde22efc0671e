"""The real SmolLM2 in each kind of file, against the runtime that the file is for. And GPT-2."""

import os
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import jaxinfer
from jaxinfer.checkpoint.reader import read_checkpoint
from jaxinfer.config.schema import Model
from jaxinfer.converters.conversion import convert
from jaxinfer.models import llama
from jaxinfer.platform.storage import discard, folder_size
from tests.support.gguf_files import Type, llama_cpp_logits, llama_quantize
from tests.support.onnx_files import build_onnx, onnxruntime_logits
from tests.support.oracle import kl_divergence, load_oracle, oracle_greedy, oracle_logits

# Each takes a quarter of a minute, so GGUF_KINDS and ONNX_KINDS can ask for more than these.
KINDS = os.environ.get("GGUF_KINDS", "Q2_K IQ4_XS MXFP4").split()


@pytest.fixture
def by_llama_cpp(smollm, shakespeare):
    def logits_of(path, **options):
        text = Tokenizer.from_file(str(smollm / "tokenizer.json")).decode(shakespeare)
        ids, logits = llama_cpp_logits(path, text, **options)
        assert ids == shakespeare
        return logits

    return logits_of


def assert_close(checkpoint, source_bytes, expected, ids):
    ratio = folder_size(checkpoint) / source_bytes
    with jaxinfer.load(checkpoint) as llm:
        divergence = kl_divergence(expected, llm.logits(ids)).mean()
    discard(checkpoint)
    print(f"mean KL {divergence:.2e}, size {ratio:.3f} of the source")
    assert ratio <= 1.1
    assert divergence <= 2e-2


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_gguf_against_llama_cpp(smollm_gguf, shakespeare, by_llama_cpp, tmp_path, kind):
    # Only the down projections are whole 256-column blocks. The others get a type of 32 columns.
    preset, chosen = ("Q8_0", "ffn") if kind == "MXFP4" else (kind, "ffn_down")
    flags = ["--tensor-type", f"{chosen}={kind.lower()}"]
    path = llama_quantize(smollm_gguf, tmp_path / "model.gguf", preset, *flags)
    convert(Model(str(path)), tmp_path / "out")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    assert Type[kind] in {tensor.tensor_type for tensor in stored.values()}
    for name, tensor in read_checkpoint(tmp_path / "out").read_tensors():
        theirs = stored[llama.GGUF_NAMES(name)]
        values = gguf.dequantize(theirs.data, theirs.tensor_type)
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(-1, 32, 2, 576).swapaxes(1, 2).reshape(values.shape)
        assert np.array_equal(tensor.decode(), values), name
    expected = by_llama_cpp(path)
    assert_close(tmp_path / "out", path.stat().st_size, expected, shakespeare)
    path.unlink()


@pytest.mark.exhaustive(when=lambda kind: kind != "Q4_K_M")
@pytest.mark.parametrize("kind", ["Q4_K_M", "Q8_0", "F16"])
def test_speed_costs_no_more_accuracy_than_in_llama_cpp(
    smollm_gguf, shakespeare, smollm_logits, by_llama_cpp, tmp_path, kind
):
    path = llama_quantize(smollm_gguf, tmp_path / "model.gguf", kind)
    with jaxinfer.load(path) as llm:
        both = llm.logits(shakespeare), by_llama_cpp(path, blas=kind == "F16")
    ours, theirs = (kl_divergence(smollm_logits, logits).mean() for logits in both)
    print(f"KL from the float model: {ours:.3e}, and llama.cpp's {theirs:.3e}")
    assert ours <= (theirs if kind == "Q8_0" else 1.15 * theirs + 2e-4)


@pytest.mark.parametrize("precision", os.environ.get("ONNX_KINDS", "int4").split())
def test_onnx_against_onnxruntime(smollm, shakespeare, tmp_path, precision):
    graph = build_onnx(smollm, tmp_path / "onnx", precision) / "model.onnx"
    convert(Model(str(graph.parent)), tmp_path / "out")
    with jaxinfer.load(tmp_path / "out", engine={"precision": "exact"}) as llm:
        exact = llm.logits(shakespeare)
    if precision != "fp16":  # where onnxruntime's own activations are rounded
        np.testing.assert_allclose(exact, onnxruntime_logits(graph, shakespeare), rtol=0, atol=1e-3)
    expected = onnxruntime_logits(graph, shakespeare, rounding=True)
    assert_close(tmp_path / "out", folder_size(graph.parent), expected, shakespeare)
    discard(graph.parent)


def test_gpt2_against_transformers(data):
    name, text = "openai-community/gpt2", "The Eiffel Tower, in Paris, was built between 1887 and"
    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    folder = Path(snapshot_download(name, allow_patterns=files))
    oracle, tokenizer = load_oracle(folder), AutoTokenizer.from_pretrained(folder)
    expected = oracle_greedy(oracle, tokenizer.encode(text), 32)
    ids = tokenizer.encode((data / "text" / "tinyshakespeare-head.txt").read_text()[:1500])[:300]
    with jaxinfer.load(name, engine={"precision": "exact"}) as llm:
        exact = oracle_logits(oracle.double(), ids)  # in float32, its own error is as large as ours
        np.testing.assert_allclose(llm.logits(ids), exact, rtol=0, atol=1e-3)
        out = llm.generate(text, chat=False, max_tokens=32)
    assert (out.token_ids, out.text) == (expected, tokenizer.decode(expected))
