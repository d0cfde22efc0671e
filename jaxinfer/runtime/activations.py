"""`engine.activations`, applied to the formats, so that a back end looks only at those."""

from collections.abc import Mapping

from msgspec.structs import replace

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.config.schema import Engine
from jaxinfer.errors import ConfigError
from jaxinfer.layers.weights import Declared
from jaxinfer.quant import Float8


def with_activations(bundle: Bundle, declared: Mapping[str, Declared], settings: Engine) -> Bundle:
    """An embedding table has no inputs, and the head's always keep 16 bits."""
    asked, formats = settings.activations, dict[str, Float8]()
    for name, tensor in bundle.tensors.items():
        if isinstance(format := tensor.format, Float8) and name in declared:
            wanted = format.fp8_inputs if asked == "auto" else asked == "fp8"
            is_layer = declared[name].axes[0] not in ("vocabulary", "positions")
            formats[name] = replace(format, fp8_inputs=wanted and is_layer)
    if asked == "fp8" and not any(format.fp8_inputs for format in formats.values()):
        raise ConfigError(
            f'engine.activations is "fp8", but the layers of {bundle.info.name} have no FP8 weights'
        )
    return bundle.relabelled(formats)
