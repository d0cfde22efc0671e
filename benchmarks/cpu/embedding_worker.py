"""all-MiniLM-L6-v2 in one runtime, from strings to normalized vectors."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cpu.worker import Figures, serve

MODEL, ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
QUERY = "how do I keep basil alive on a windowsill?"

Embed = Callable[[list[str]], Any]


def ours(precision: str, threads: int, batch: int) -> Embed:
    import jaxinfer

    engine = {"threads": threads, "precision": "exact" if precision == "float32" else "fast"}
    quantize = "int8" if precision == "int8" else None
    llm = jaxinfer.load(MODEL, engine=engine, model={"quantize": quantize})
    return lambda texts: llm.embed(texts, truncate=True)


def sentence_transformers(precision: str, threads: int, batch: int) -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(MODEL, device="cpu", model_kwargs={"dtype": precision})
    return lambda texts: model.encode(texts, batch_size=batch)


def onnx_runtime(precision: str, threads: int, batch: int) -> Embed:
    """A batch of 256 is fastembed's way. For any other, the texts are first sorted by length."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    (options := onnxruntime.SessionOptions()).intra_op_num_threads = threads
    file = f"onnx/model{'_quantized' * (precision == 'int8')}.onnx"
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX, file), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(ONNX, "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.enable_padding()

    def pooled(texts: list[str]) -> Any:
        encodings = tokenizer.encode_batch_fast(texts)
        ids, mask = (
            np.array([getattr(e, n) for e in encodings]) for n in ("ids", "attention_mask")
        )
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        sums = (mask[:, None].astype(np.float32) @ session.run(None, inputs)[0])[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def embed(texts: list[str]) -> Any:
        ordered = texts if batch == 256 else sorted(texts, key=len)
        return np.concatenate([pooled(ordered[n : n + batch]) for n in range(0, len(texts), batch)])

    return embed


RUNTIMES = {"jaxinfer": ours, "sentence-transformers": sentence_transformers}
RUNTIMES["ONNX Runtime"] = onnx_runtime


def main(runtime: str, precision: str, threads: str, batch: str, file: str) -> None:
    embed = RUNTIMES[runtime](precision, int(threads), int(batch))
    passages = json.loads(Path(file).read_text())

    def seconds(texts: list[str]) -> float:
        began = time.perf_counter()
        embed(texts)
        return time.perf_counter() - began

    def measure(count: int) -> Figures:
        query = statistics.median(seconds([QUERY]) for _ in range(100))
        return {"passages": seconds(passages[:count]), "query": query}

    for count in (1, 3, 100):
        seconds(passages[:count])
    serve(f"{runtime} at {batch}", measure)


if __name__ == "__main__":
    main(*sys.argv[1:])
