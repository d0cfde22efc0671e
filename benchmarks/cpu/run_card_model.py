"""The shape of DeepSeek-R1-Distill-Qwen-1.5B, with random weights."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

LAYERS, HIDDEN, INNER, HEADS, KV_HEADS, VOCABULARY = 28, 1536, 8960, 12, 2, 151_936
KV_WIDTH = HIDDEN // HEADS * KV_HEADS
CONTROL = ["<|end|>", "<|begin|>", "<|User|>", "<|Assistant|>"]
TEMPLATE = "{% for m in messages %}<|User|>{{ m.content }}{% endfor %}<|Assistant|>"


def shapes() -> Iterator[tuple[str, tuple[int, ...]]]:
    yield "token_embd.weight", (VOCABULARY, HIDDEN)
    for block in (f"blk.{layer}" for layer in range(LAYERS)):
        yield f"{block}.attn_norm.weight", (HIDDEN,)
        for name, rows in [("q", HIDDEN), ("k", KV_WIDTH), ("v", KV_WIDTH)]:
            yield f"{block}.attn_{name}.weight", (rows, HIDDEN)
            yield f"{block}.attn_{name}.bias", (rows,)
        yield f"{block}.attn_output.weight", (HIDDEN, HIDDEN)
        yield f"{block}.ffn_norm.weight", (HIDDEN,)
        yield f"{block}.ffn_gate.weight", (INNER, HIDDEN)
        yield f"{block}.ffn_up.weight", (INNER, HIDDEN)
        yield f"{block}.ffn_down.weight", (HIDDEN, INNER)
    yield "output_norm.weight", (HIDDEN,)
    yield "output.weight", (VOCABULARY, HIDDEN)


def add_vocabulary(writer: gguf.GGUFWriter) -> None:
    """Made up, but as large as the real one, so that it costs as much memory."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    spellings = (word for n in (2, 3, 4) for word in itertools.product(letters, repeat=n))
    words = list(map("".join, itertools.islice(spellings, VOCABULARY - 256 - len(CONTROL))))
    ordinary = sorted(ByteLevel.alphabet()) + words
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("deepseek-r1-qwen")
    writer.add_token_list(ordinary + CONTROL)
    writer.add_token_types(
        [gguf.TokenType.NORMAL] * len(ordinary) + [gguf.TokenType.CONTROL] * len(CONTROL)
    )
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_eos_token_id(len(ordinary))
    writer.add_bos_token_id(len(ordinary) + 1)
    writer.add_add_bos_token(True)
    writer.add_chat_template(TEMPLATE)


def write_float16(path: Path) -> None:
    writer = gguf.GGUFWriter(path, "qwen2")
    writer.add_block_count(LAYERS)
    writer.add_context_length(131_072)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_rope_freq_base(10_000.0)
    writer.add_layer_norm_rms_eps(1e-6)
    add_vocabulary(writer)
    dtypes: dict[int, np.dtype[Any]] = {1: np.dtype(np.float32), 2: np.dtype(np.float16)}
    for name, shape in shapes():
        dtype = dtypes[len(shape)]
        writer.add_tensor_info(name, shape, dtype, int(np.prod(shape)) * dtype.itemsize)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for name, shape in shapes():
        values = 0.02 * random.standard_normal(shape, np.float32) + ("norm" in name)
        writer.write_tensor_data(values.astype(dtypes[len(shape)]))
    writer.close()


def write_safetensors(folder: Path) -> None:
    """The same shape as transformers saves it, which is what onnxruntime-genai's builder reads."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(
        "qwen2",
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=INNER,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        max_position_embeddings=8192,
        tie_word_embeddings=False,
        bos_token_id=0,
        eos_token_id=1,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
