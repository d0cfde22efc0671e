"""One tower's part of an `mmproj` file."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxinfer.converters.gguf.blocks import weight_of
from jaxinfer.converters.gguf.header import Header
from jaxinfer.converters.weights import Weight
from jaxinfer.errors import ModelError
from jaxinfer.models.names import Names
from jaxinfer.models.tower import Fields, Modality


class Found(NamedTuple):
    fields: Fields
    weights: dict[str, Weight]
    names: Names


@dataclass(frozen=True)
class Projector:
    header: Header
    model: Header  # of the language model
    modality: Modality

    def get(self, key: str, kind: Any, *default: Any) -> Any:
        return self.header.get(f"clip.{self.modality}.{key}", kind, *default)

    def of_model(self, key: str, kind: Any, *default: Any) -> Any:
        return self.model.get(
            f"{self.model.get('general.architecture', str)}.{key}", kind, *default
        )

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.header.tensors:
            raise ModelError(f"{self.header.path} lacks the tensor {name}")
        return self.header.tensors[name].shape

    def weights(self) -> dict[str, Weight]:
        return {
            name: weight_of(replace(t, shape=(t.rows, t.shape[-1])) if t.shape[2:] else t)
            for name, t in self.header.tensors.items()
            if name.startswith(("a.", "mm.a.")) == (self.modality == "audio")
        }

    def sizes(self) -> Fields:
        """Those that towers have in common, by transformers' names."""
        return {
            "out_hidden_size": self.get("projection_dim", int),
            "hidden_size": self.get("embedding_length", int),
            "num_hidden_layers": self.get("block_count", int),
            "num_attention_heads": self.get("attention.head_count", int),
            "image_size": self.get("image_size", int, None),
            "patch_size": self.get("patch_size", int, None),
            "image_mean": self.get("image_mean", list[float], None),
            "image_std": self.get("image_std", list[float], None),
        }
