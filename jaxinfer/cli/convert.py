"""`jaxinfer convert`."""

import math
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxinfer.cli.arguments import Overrides, Quantize, Source, read_text
from jaxinfer.cli.models import Model
from jaxinfer.config.values import format_bytes
from jaxinfer.errors import ConfigError

if TYPE_CHECKING:
    from jaxinfer.checkpoint.bundle import Bundle

_CALIBRATION_TOKENS = 16384
_BITS_HELP = "Quantize to an average of so many bits per weight, such as 4.8."
_CALIBRATE_HELP = "A UTF-8 text, on whose activations the rounding errors are compensated."
_TOKENS_HELP = f"The most to take from that text.  [default: {_CALIBRATION_TOKENS}]"
_TEXT_HELP = "A UTF-8 text to measure the loss on.  [default: the end of the calibration text]"
_PLAIN_HELP = "Write an ordinary Orbax checkpoint of float32 arrays, to train on."


def convert(
    source: Model,
    out: Annotated[Path, typer.Argument(help="The checkpoint folder to create.")],
    quantize: Quantize = None,
    bits: Annotated[float | None, typer.Option(metavar="N", help=_BITS_HELP)] = None,
    calibrate: Annotated[Path | None, typer.Option(metavar="FILE", help=_CALIBRATE_HELP)] = None,
    calibration_tokens: Annotated[
        int | None, typer.Option(min=32, metavar="N", help=_TOKENS_HELP)
    ] = None,
    text: Annotated[Path | None, typer.Option(metavar="FILE", help=_TEXT_HELP)] = None,
    plain: Annotated[bool, typer.Option("--plain", help=_PLAIN_HELP)] = False,
    overrides: Overrides = None,
) -> None:
    """Convert a model to a checkpoint, with its values unchanged unless it is to be quantized."""
    model = Source(source, quantize=quantize, overrides=overrides).settings().model
    if bits is not None and not 0 < bits <= 16:
        raise ConfigError(f"--bits must be above 0 and at most 16, not {bits:g}")
    if bits and model.quantize:
        raise ConfigError("--bits chooses the formats itself, so it cannot go with --quantize")
    if plain and (bits or calibrate or text):
        raise ConfigError("--plain cannot go with --bits, --calibrate or --text")
    if (calibrate or text) and not (bits or model.quantize):
        raise ConfigError(f"{'--calibrate' if calibrate else '--text'} needs --bits or --quantize")
    if calibration_tokens and not calibrate:
        raise ConfigError("--calibration-tokens needs --calibrate")
    calibration, measured = (read_text(path) if path else None for path in (calibrate, text))
    from jaxinfer.bench.perplexity import score_logits
    from jaxinfer.converters import conversion
    from jaxinfer.loader import arrays, quantizing

    if plain or not (bits or model.quantize):
        (arrays.write_plain if plain else conversion.convert)(model, out)
        return print(out)
    tokens = calibration_tokens or _CALIBRATION_TOKENS
    recipe = quantizing.Recipe(bits, calibration, tokens, measured)
    result, original, windows = quantizing.convert(model, out, recipe)
    print(out, *_sizes(result, original), sep="\n", flush=True)
    if windows:
        scores = score_logits(windows, quantizing.logits_of([result, original], windows))
        assert scores.comparison
        kl, where = (
            scores.comparison.mean_kl,
            f"of {text}" if text else f"held out from {calibrate}",
        )
        print(f"KL       {kl:.3g} from the source, on {scores.tokens} tokens {where}")


def _sizes(result: "Bundle", original: "Bundle") -> list[str]:
    from jaxinfer.converters.quantizing.budget import bits_per_weight

    now, before = (sum(its.bytes for its in b.tensors.values()) for b in (result, original))
    weights = Counter[str]()
    for its in result.tensors.values():
        weights[its.format.name.partition("-")[0]] += math.prod(its.shape)
    shares = {name: count / weights.total() for name, count in sorted(weights.items())}
    return [
        f"size     {format_bytes(now)} from {format_bytes(before)}, "
        f"at {bits_per_weight(result):.2f} bits per weight",
        "formats  " + ", ".join(f"{s:.0%} {name}" for name, s in shares.items() if s > 0.005),
    ]
