"""The plan for a conformer: the windows in which it hears a sound, and their buckets."""

from dataclasses import dataclass

from jaxinfer.checkpoint.bundle import Bundle
from jaxinfer.config import Settings
from jaxinfer.config.schema import Speech
from jaxinfer.config.speech_options import RATE
from jaxinfer.config.values import format_bytes
from jaxinfer.errors import ConfigError
from jaxinfer.layers.weights import declared_weights
from jaxinfer.models import silero
from jaxinfer.models.parakeet import Parakeet, ParakeetConfig
from jaxinfer.models.registry import find_family
from jaxinfer.ops import Needs, select_backend
from jaxinfer.ops.selection import NO_FAULTS, Faults
from jaxinfer.platform.device import Device
from jaxinfer.runtime.activations import with_activations
from jaxinfer.runtime.chunks import fourfold
from jaxinfer.runtime.encoders.runner import EncoderPlan
from jaxinfer.runtime.memory import FEW_REQUESTS
from jaxinfer.runtime.network_plan import NetworkPlan
from jaxinfer.runtime.planner import plan_on_one_device, step_tokens
from jaxinfer.runtime.sharding import Sharding

_CHUNK_MS, _CONTEXT_MS = 40_000, 4000
_MOST_FRAMES = 2048  # of a window
_STREAMED_FRAMES = 128  # in one pass, when that much audio is waiting
_FEWEST_FRAMES = 32


@dataclass(frozen=True, kw_only=True)
class ConformerPlan(EncoderPlan[Parakeet]):
    """Its sizes are in the encoder's frames."""

    placement: NetworkPlan
    chunk: int
    left: int
    right: int
    max_symbols: int
    max_rows: int
    max_frames: int  # of a step with several rows

    @property
    def sharding(self) -> Sharding:
        return self.placement.sharding

    @property
    def config(self) -> ParakeetConfig:
        return self.network.config

    @property
    def kept(self) -> int:
        """Of earlier passes. Only a streaming encoder keeps any."""
        return self.left // self.chunk * self.chunk * self.config.streams

    def rows_of(self, length: int) -> list[int]:
        return fourfold(max(1, min(self.max_rows, self.max_frames // length)))

    @property
    def frame_samples(self) -> int:
        return self.config.subsampling_factor * self.config.features.hop_length

    def describe(self) -> str:
        own = self.placement
        return (
            f"{own.bundle.info.name} on {own.device.name}, {own.ops.describe()}: "
            f"{format_bytes(own.weight_bytes)} of weights, "
            f"in chunks of {self.chunk * self.frame_samples / RATE:g} s"
        )


def make_conformer_plan(
    bundle: Bundle, settings: Settings, device: Device, faults: Faults = NO_FAULTS
) -> ConformerPlan:
    bundle, engine = bundle.renamed(silero.PREFIX, None), settings.engine
    network = find_family(bundle.info.family).network(bundle.info.config)
    assert isinstance(network, Parakeet)
    bundle = with_activations(bundle, declared_weights(network), engine)
    needs = Needs({tensor.format for tensor in bundle.tensors.values() if tensor.shape[1:]})
    ops, c = select_backend(engine, device, needs, faults), network.config
    placement = plan_on_one_device(bundle, network, device, ops, engine.cuda_graph)
    if (size := placement.weight_bytes) > device.memory:
        raise ConfigError(
            f"{device.name} has too little memory for {format_bytes(size)} of weights"
        )
    most = settings.speech.max_symbols_per_step
    if most and not c.predictor:
        raise ConfigError("speech.max_symbols_per_step is for transducers, and this is a CTC model")
    symbols = most or (c.predictor.max_symbols_per_step if c.predictor else 1)
    chunk, left, right = _windows(c, settings.speech)
    return ConformerPlan(
        network=network,
        lengths=_lengths(c, chunk, left + right),
        placement=placement,
        chunk=chunk,
        left=left,
        right=right,
        max_symbols=symbols,
        max_rows=engine.max_concurrency or FEW_REQUESTS,
        max_frames=step_tokens(engine, device),
    )


def _lengths(c: ParakeetConfig, chunk: int, context: int) -> tuple[int, ...]:
    if c.streams:
        return tuple(sorted({chunk, max(1, _STREAMED_FRAMES // chunk) * chunk}))
    sizes = [-(-(chunk + context) // 2**power) for power in (3, 2, 1)]
    return (*(size for size in sizes if size >= _FEWEST_FRAMES), chunk + context)


def _windows(c: ParakeetConfig, speech: Speech) -> tuple[int, int, int]:
    frame_ms = 1000 * c.subsampling_factor * c.features.hop_length / RATE

    def frames(given: int | None, usual: float) -> int:
        return round(usual if given is None else given / frame_ms)

    if c.left_context is None:
        chunk = frames(speech.chunk, min(_CHUNK_MS / frame_ms, _MOST_FRAMES // 2))
        usual = min(_CONTEXT_MS / frame_ms, _MOST_FRAMES // 4)
        left, right = (frames(side, usual) for side in (speech.left_context, speech.right_context))
    elif speech.right_context:
        raise ConfigError("speech.right_context is set, but a streaming model sees only its chunk")
    else:
        chunk, right = frames(speech.chunk, c.lookahead + 1), 0
        left = frames(speech.left_context, c.left_context)
    if not chunk or left + chunk + right > _MOST_FRAMES:
        raise ConfigError(
            f"speech.chunk must be at least {frame_ms:g} ms, "
            f"and with its contexts at most {_MOST_FRAMES * frame_ms / 1000:g} s"
        )
    return chunk, left, right
