"""The choice of back end."""

import logging

from jaxinfer.config.schema import Engine
from jaxinfer.errors import ConfigError
from jaxinfer.machine import usable_cores
from jaxinfer.ops.backend import Backend
from jaxinfer.ops.cpu import CpuKernels, native
from jaxinfer.ops.reference import Reference

log = logging.getLogger(__name__)


def select_backend(settings: Engine, platform: str) -> Backend:
    exact, choice = settings.precision == "exact", settings.kernels
    if choice == "pallas":
        raise ConfigError('engine.kernels = "pallas" is not supported yet')
    if choice == "cpu" and platform != "cpu":
        raise ConfigError(
            f'engine.kernels = "cpu" cannot run on a {platform} device: set JAX_PLATFORMS=cpu'
        )
    if platform == "cpu" and choice != "reference":
        try:
            threads = min(settings.threads or usable_cores(), usable_cores())
            return CpuKernels(native.choose_instruction_set(), threads, exact)
        except native.Unavailable as reason:
            if choice == "cpu":
                raise ConfigError(f'engine.kernels = "cpu" cannot run: {reason}') from None
            log.warning(
                "Running on plain XLA, which is 30 to 70 times slower on 16-bit and quantized "
                "weights: %s",
                reason,
            )
    if settings.threads:
        log.warning("engine.threads has no effect: it caps the CPU kernels, which are not in use")
    return Reference("float32" if exact or platform == "cpu" else "bfloat16")
