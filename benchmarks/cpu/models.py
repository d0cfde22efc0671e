"""The models that the benchmark runs, each made on first use."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.cpu import run_card_model

FOLDER = Path(".tools/models").absolute()


def made(name: str, make: Callable[[Path], object]) -> Path:
    """`make` writes into a scratch folder, so that an interrupted run leaves no half a model."""
    if not (path := FOLDER / name).exists():
        print(f"Making {path}", file=sys.stderr)
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            make(Path(scratch, name))
            Path(scratch, name).rename(path)
    return path


def smollm(size: str = "135M") -> Path:
    files = ["*.json", "model.safetensors"]
    return Path(snapshot_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", allow_patterns=files))


def llama_quantize(source: Path, target: Path, kind: str, *flags: str | Path) -> None:
    if not shutil.which("llama-quantize"):
        sys.exit("Making the model needs llama-quantize on PATH: see docs/performance.md")
    command: list[str | Path] = ["llama-quantize", *flags, source, target, kind]
    subprocess.run(command, check=True, capture_output=True)


def _build_onnx(source: Path, target: Path) -> None:
    from tests.support.onnx_files import build_onnx

    build_onnx(source, target, "int4")


def run_card_gguf() -> Path:
    def make(path: Path) -> None:
        run_card_model.write_float16(wide := path.with_name("f16.gguf"))
        llama_quantize(wide, path, "Q4_K_M")

    return made("run-card-1.5b-q4_k_m.gguf", make)


def run_card_onnx() -> Path:
    def make(path: Path) -> None:
        source = path.with_name("source")
        run_card_model.write_safetensors(source)
        for file in smollm().glob("tokenizer*"):  # the builder wants one, and nothing reads it
            shutil.copy(file, source)
        _build_onnx(source, path)

    return made("run-card-1.5b-int4", make)


def shaped_gguf(shape: str) -> Path:
    """Random weights in one of `configs/shapes`, with SmolLM2's tokenizer."""

    def make(path: Path) -> None:
        import torch
        import transformers

        from tests.support.gguf_files import Type, save_gguf

        sizes = json.loads(Path("configs/shapes", f"{shape}.json").read_text())
        if (kind := sizes.pop("model_type")) == "qwen3_5":
            kind, rope = "qwen3_5_text", {"rope_type": "default", "mrope_section": [11, 11, 10]}
            sizes["rope_parameters"] = rope | {"rope_theta": sizes.pop("rope_theta")}
        config = transformers.AutoConfig.for_model(kind, bos_token_id=1, eos_token_id=2, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(source := path.with_name("source"))
        for file in smollm().glob("tokenizer*"):
            shutil.copy(file, source)
        llama_quantize(
            save_gguf(source, path.with_name("wide"), Type.F16, pre="smollm"), path, "Q4_K_M"
        )

    return made(f"{shape}-q4_k_m.gguf", make)


def converted_gguf(shape: str, kind: str) -> Path:
    """The same through llama.cpp's converter, in Q8_0 or with the experts in MXFP4."""

    def make(path: Path) -> None:
        import torch
        import transformers
        from safetensors.torch import save_file

        from tests.support.llama_converter import running
        from tests.support.tiny import as_mxfp4

        sizes = json.loads(Path("configs/shapes", f"{shape}.json").read_text())
        config = transformers.AutoConfig.for_model(sizes.pop("model_type"), **sizes)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        noise, source = (0.02 * torch.randn(1_000_003)).bfloat16(), path.with_name("source")

        def filled(name: str, like: torch.Tensor) -> torch.Tensor:
            if not like.is_meta:
                return like
            values = noise.repeat(like.numel() // len(noise) + 1)[: like.numel()].view(like.shape)
            return values.clone() + 1 if "norm" in name else values.clone()

        tensors = as_mxfp4(model.state_dict()) if kind == "MXFP4" else model.state_dict()
        tensors = {name: filled(name, like) for name, like in tensors.items()}
        if kind == "MXFP4":
            config.architectures = [type(model).__name__]
            config.save_pretrained(source)
            save_file(tensors, source / "model.safetensors")
        else:
            model.load_state_dict(tensors, assign=True)
            model.save_pretrained(source)
        for file in smollm().glob("tokenizer*"):
            shutil.copy(file, source)
        with running() as convert:
            convert(source, path, kind="q8_0")

    return made(f"{shape}-{kind.lower()}.gguf", make)


def smollm_gguf(kind: str, size: str = "135M") -> Path:
    def make(path: Path) -> None:
        from tests.support.gguf_files import Type, save_gguf

        if kind == "F16":
            save_gguf(smollm(size), path, Type.F16, pre="smollm")
        else:
            llama_quantize(smollm_gguf("F16", size), path, kind)

    return made(f"smollm2-{size}-{kind}.gguf".lower(), make)


def seeing_ggufs(name: str) -> list[Path]:
    """A model and its projector, in float16."""

    def make(path: Path, *, mmproj: bool) -> None:
        from tests.support.llama_converter import running

        folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        with running() as convert:
            convert(Path(folder), path, mmproj=mmproj, kind="f16")

    files = {f"{name.partition('/')[2]}.gguf": False, f"mmproj-{name.partition('/')[2]}.gguf": True}
    return [made(file, partial(make, mmproj=mmproj)) for file, mmproj in files.items()]


def smollm_onnx() -> Path:
    return made("smollm2-135m-int4", lambda path: _build_onnx(smollm(), path))


def whisper() -> Path:
    files = ["*.json", "merges.txt", "model.safetensors"]
    return Path(snapshot_download("openai/whisper-base", allow_patterns=files))


def whisper_for_ctranslate2() -> Path:
    def make(target: Path) -> None:
        converter = [sys.executable, "-m", "ctranslate2.converters.transformers"]
        files = ["--model", str(whisper()), "--output_dir", str(target)]
        subprocess.run([*converter, *files, "--copy_files", "tokenizer.json"], check=True)

    return made("whisper-base-ctranslate2", make)
