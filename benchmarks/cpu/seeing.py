"""SmolVLM-256M-Instruct's time for a picture and a short reply, beside transformers and llama.cpp.

Each runs in a process of its own, and takes a new picture in each round, so that no cache helps.
"""

import argparse
import base64
import io
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

MODEL, TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", 32
SIZE = 2048, 512  # four squares, and one of the whole
Answer = Callable[[Image.Image], int]  # gives the prompt's tokens


def _asked(image: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"role": "user", "content": [image, {"type": "text", "text": "Describe it at length."}]}
    ]


def _jaxinfer(threads: int, *_: str) -> Answer:
    import jaxinfer

    llm, how = (
        jaxinfer.load(MODEL, engine={"threads": threads}),
        {"temperature": 0, "ignore_eos": True},
    )
    return lambda image: (
        llm.generate(
            _asked({"type": "image", "image": image}), max_tokens=TOKENS, **how
        ).usage.prompt_tokens
    )


def _transformers(threads: int, *_: str) -> Answer:
    import torch
    import transformers

    torch.set_num_threads(threads)
    processor = transformers.AutoProcessor.from_pretrained(MODEL, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    text = processor.apply_chat_template(_asked({"type": "image"}), add_generation_prompt=True)

    def answer(image: Image.Image) -> int:
        inputs = processor(text=text, images=[image], return_tensors="pt")
        model.generate(**inputs, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)
        return inputs.input_ids.shape[1]

    return answer


def _llama_cpp(threads: int, model: str, projector: str) -> Answer:
    from llama_cpp import Llama
    from llama_cpp.llama_chat_format import MTMDChatHandler

    how = {"n_threads": threads, "n_threads_batch": threads, "n_ctx": 2048, "verbose": False}
    llm = Llama(
        model, chat_handler=MTMDChatHandler(projector, verbose=False), flash_attn=True, **how
    )

    def answer(image: Image.Image) -> int:
        image.save(file := io.BytesIO(), "BMP")
        url = {"url": f"data:image/bmp;base64,{base64.b64encode(file.getvalue()).decode()}"}
        asked = _asked({"type": "image_url", "image_url": url})
        return llm.create_chat_completion(asked, max_tokens=TOKENS, temperature=0)["usage"][
            "prompt_tokens"
        ]

    return answer


_RUNTIMES: dict[str, Callable[..., Callable[[Image.Image], int]]] = {
    "jaxinfer": _jaxinfer,
    "transformers": _transformers,
    "llama.cpp": _llama_cpp,
}


def _work(name: str, threads: str, *files: str) -> None:
    answer = _RUNTIMES[name](int(threads), *files)
    for seed in sys.stdin:
        noise = np.random.default_rng(int(seed)).integers(256, size=(4, 16, 3), dtype=np.uint8)
        image, began = Image.fromarray(noise).resize(SIZE), time.perf_counter()
        print(answer(image), time.perf_counter() - began, flush=True)


def main() -> None:
    from benchmarks.cpu import models
    from jaxinfer.platform.machine import usable_cores

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", type=Path, required=True, help="has llama-cpp-python")
    parser.add_argument("--rounds", type=int, default=3)
    given, runs = parser.parse_args(), {name: list[list[float]]() for name in _RUNTIMES}
    rest = [str(usable_cores()), *map(str, models.seeing_ggufs(MODEL))]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers: dict[str, Any] = {
        name: subprocess.Popen(
            [
                given.peer_python if name == "llama.cpp" else sys.executable,
                "-P",
                __file__,
                "--work",
                name,
                *rest,
            ],
            **pipes,
        )
        for name in _RUNTIMES
    }
    for seed in range(1 + given.rounds):
        for name, worker in workers.items():
            print(seed, file=worker.stdin, flush=True)
            runs[name].append(list(map(float, worker.stdout.readline().split())))
    print("| Runtime | Prompt tokens | Seconds |\n|---|---|---|")
    for name, (_, *timed) in runs.items():
        workers[name].communicate()
        print(f"| {name} | {timed[0][0]:.0f} | {statistics.median(its for _, its in timed):.1f} |")


if __name__ == "__main__":
    _work(*sys.argv[2:]) if sys.argv[1:2] == ["--work"] else main()
