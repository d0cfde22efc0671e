"""What llama.cpp's tools make of SmolLM2, and the text that both sides calibrate on."""

import subprocess
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.cpu.models import llama_quantize, made, smollm, smollm_gguf
from jaxinfer.platform.storage import digest

WINDOW = 512


def excerpt(text: Path, tokens: int) -> Path:
    """A file of its first tokens."""
    content = text.read_text("utf-8-sig")
    spans = Tokenizer.from_file(str(smollm() / "tokenizer.json")).encode(content).offsets
    start = content[: spans[:tokens][-1][1]]
    return made(f"text-{digest(start)[:8]}.txt", lambda path: path.write_text(start))


def gguf(size: str, kind: str, calibration: Path | None) -> Path:
    if not calibration:
        return smollm_gguf(kind, size)
    source, stem = smollm_gguf("F16", size), f"smollm2-{size}-{calibration.stem}".lower()

    def measure(path: Path) -> None:
        files = ["-m", str(source), "-f", str(calibration), "-o", str(path)]
        flags = ["--ctx-size", str(WINDOW), "--threads", "1", "--no-ppl", "--no-escape"]
        subprocess.run(["llama-imatrix", *files, *flags], check=True, capture_output=True)

    def quantize(path: Path) -> None:
        llama_quantize(source, path, kind, "--imatrix", made(f"{stem}-imatrix.gguf", measure))

    return made(f"{stem}-{kind.lower()}.gguf", quantize)
