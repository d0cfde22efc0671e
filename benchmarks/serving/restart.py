"""How much sooner a long prompt's first token comes after a restart, with the disk tier."""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx

from benchmarks.cpu import models
from benchmarks.serving.server import serving
from jaxinfer.platform.file_store import stored_files
from jaxinfer.platform.storage import contexts_folder

TOKENS, ROUNDS = 4000, 3
MODELS = {
    "SmolLM2": lambda: models.smollm_gguf("Q4_K_M"),
    "Qwen3.5-0.8B": lambda: models.shaped_gguf("qwen3.5-0.8b"),
}


def first_token(url: str, salt: int) -> tuple[float, int]:
    """Seconds as the client sees them, and the tokens that were cached."""
    body = {"prompt": list(range(1000, 1000 + TOKENS)), "max_tokens": 1, "cache_salt": str(salt)}
    with httpx.Client(timeout=600, trust_env=False) as client:
        began = time.perf_counter()
        usage = client.post(f"{url}/completions", json=body).raise_for_status().json()["usage"]
        return time.perf_counter() - began, usage["prompt_tokens_details"]["cached_tokens"]


def evict_from_page_cache(folder: Path) -> None:
    for path, _ in stored_files(folder):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(name: str, model: Path) -> None:
    """Each server first answers the prompt of the one before it, and then a new one."""
    cold, warm = [], []
    with tempfile.TemporaryDirectory(dir=models.FOLDER) as parent:  # as /tmp may be in memory
        folder = contexts_folder(Path(parent))
        disk = "context_cache.disk_capacity=4GiB", f"context_cache.disk_path={parent}"
        for n in range(1 + ROUNDS):
            evict_from_page_cache(folder)
            with serving(model, f"engine.max_context={2 * TOKENS}", *disk) as server:
                warm += [first_token(server.url, n - 1)] if n else []
                cold += [first_token(server.url, n)] if n < ROUNDS else []
        size = sum(status.st_size for _, status in stored_files(folder)) / ROUNDS / 2**20
    slow, fast = (statistics.median(seconds for seconds, _ in its) for its in (cold, warm))
    facts = f"{min(cached for _, cached in warm)} | {size:.0f} | {slow:.2f} | {fast:.3f}"
    print(f"| {name} Q4_K_M | {facts} | {slow / fast:.0f} |", flush=True)


if __name__ == "__main__":
    print("| Model | Cached tokens | On disk, MiB | Cold, s | From disk, s | Ratio |")
    print("|---" * 6 + "|")
    for name in sys.argv[1:] or MODELS:
        measure(name, MODELS[name]())
