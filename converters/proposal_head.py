"""`speculative.proposal_head = "optimized"`: a model's head at four bits, and perhaps shortened."""

import json
from collections.abc import Iterator

import numpy as np

from jaxinfer.checkpoint.bundle import Bundle, ModelInfo, TensorInfo
from jaxinfer.errors import ModelError
from jaxinfer.quant import Affine, Floats, Tensor
from jaxinfer.quant.quantize import quantize

FORMAT = Affine(4, 64)


def proposal_head(bundle: Bundle, rows: int | None) -> Bundle:
    """Tokenizers number their tokens from the most frequent on, but for the special ones."""
    module = "lm_head" if "lm_head.weight" in bundle.tensors else "embed_tokens"
    (vocabulary, columns), name = bundle.tensors[f"{module}.weight"].shape, bundle.info.name
    if columns % FORMAT.group or f"{module}.order" in bundle.tensors:
        raise ModelError(
            f'speculative.proposal_head = "optimized" needs a head with its columns in order and '
            f"in groups of {FORMAT.group}, which that of {name} is not"
        )
    is_ordinary = ~np.isin(np.arange(vocabulary), _special_tokens(bundle))
    tokens = np.sort(np.argsort(is_ordinary, kind="stable")[:rows])

    def read_tensors() -> Iterator[tuple[str, Tensor]]:
        head = bundle.read_whole(f"{module}.weight")
        yield "weight", quantize(head.take_rows(tokens), FORMAT)
        yield "tokens", Tensor.of_floats(tokens.astype(np.float32))

    tensors = {
        "weight": TensorInfo(FORMAT, (len(tokens), columns)),
        "tokens": TensorInfo(Floats("float32"), tokens.shape),
    }
    return Bundle(ModelInfo(f"{name} (proposal head)", "proposal head", {}), tensors, read_tensors)


def _special_tokens(bundle: Bundle) -> list[int]:
    added = json.loads(bundle.tokenizer_json or "{}").get("added_tokens") or []
    return [*(token["id"] for token in added), *bundle.info.generation.eos_token_ids]
