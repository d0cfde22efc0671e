"""The choice of back end. A slower one is never taken in silence."""

import logging
from collections.abc import Mapping

import jax

from jaxinfer.config.schema import Engine
from jaxinfer.errors import ConfigError
from jaxinfer.ops.backend import Backend, Needs
from jaxinfer.ops.reference import Reference
from jaxinfer.ops.reference_products import WIDENED_ON_CPU, WIDENED_ON_GPU
from jaxinfer.platform.device import Device
from jaxinfer.platform.machine import usable_cores

log = logging.getLogger(__name__)

Faults = Mapping[str, str]  # by the name of each GPU kernel that cannot be used, why not

_HOPPER_JAX, _OTHERS_JAX = (0, 11, 2), (0, 12, 1)
NO_FAULTS: Faults = {}


def select_backend(
    settings: Engine, device: Device, needs: Needs, faults: Faults = NO_FAULTS
) -> Backend:
    """`faults` are those that the self-check has found."""
    choice, on_cpu = settings.kernels, device.platform == "cpu"
    if choice not in ("auto", "reference", "cpu" if on_cpu else "pallas"):
        hint = "it needs an NVIDIA GPU" if on_cpu else "set JAX_PLATFORMS=cpu"
        raise ConfigError(f'engine.kernels = "{choice}" cannot run on {device.name}: {hint}')
    if on_cpu or choice == "reference":
        _refuse_fp8(
            settings, f"this is {device.name}" if on_cpu else 'engine.kernels is "reference"'
        )
    if on_cpu and choice != "reference":
        return _cpu_kernels(settings)
    if settings.threads:
        log.warning("engine.threads has no effect: it caps the CPU kernels, which are not in use")
    kernels = None if choice == "reference" else _pallas_kernels(settings, device, needs, faults)
    return kernels or reference_for(device, settings.precision)


def reference_for(device: Device, precision: str = "fast") -> Reference:
    """Where bfloat16 is no operand, XLA would widen all weights at once."""
    has_bfloat16 = device.platform != "cpu" and not (0, 0) < device.capability < (8, 0)
    operands = "bfloat16" if has_bfloat16 and precision != "exact" else "float32"
    return Reference(
        operands, widened=WIDENED_ON_CPU if device.platform == "cpu" else WIDENED_ON_GPU
    )


def _fall_back(settings: Engine, consequence: str, reason: object) -> None:
    if settings.kernels != "auto":
        raise ConfigError(f'engine.kernels = "{settings.kernels}" cannot run: {reason}')
    log.warning("%s: %s", consequence, reason)


def _refuse_fp8(settings: Engine, reason: str) -> None:
    if settings.activations == "fp8":
        raise ConfigError(f'engine.activations = "fp8" needs the GPU\'s matmul kernel: {reason}')


def _cpu_kernels(settings: Engine) -> Backend:
    from jaxinfer.cpu_kernels import isa  # a GPU has no use for LLVM
    from jaxinfer.ops.cpu import CpuKernels

    threads = min(settings.threads or usable_cores(), usable_cores())
    return CpuKernels(isa.choose(), threads, exact=settings.precision == "exact")


def _pallas_kernels(
    settings: Engine, device: Device, needs: Needs, faults: Faults
) -> Backend | None:
    if reason := _why_no_pallas(settings, device):
        _refuse_fp8(settings, reason)
        _fall_back(settings, "Running on plain XLA, which is slower than the GPU kernels", reason)
        return None
    from jaxinfer.ops.pallas import backend, tuning  # they need a recent jax

    sizes = tuning.Tuning.of(device)
    if not sizes.gpu.has_fp8:
        _refuse_fp8(settings, f"{device.name} has no FP8 products")
    faults = {**faults, **_misfits(needs)}
    if "matmul" in faults:
        _refuse_fp8(settings, faults["matmul"])
    for kernel, fault in faults.items():
        _fall_back(settings, f"Running {kernel} on plain XLA, which is slower", fault)
    wanted = {
        "sampling": needs.samples,
        "routing": needs.expert_formats,
        "delta rule": needs.delta_rules,
        "balance": needs.balances,
    }
    working = tuple(
        name for name in backend.KERNELS if wanted.get(name, True) and name not in faults
    )
    return backend.PallasKernels(tuning=sizes, kernels=working) if working else None


def _misfits(needs: Needs) -> Faults:
    """The shapes that the kernels do not take."""
    from jaxinfer.ops.pallas import attention, recurrence

    misfits = {}
    for heads, page_floats in needs.delta_rules:
        if reason := recurrence.why_not(heads, page_floats):
            misfits["delta rule"] = reason
    lacks_all = not any(attention.takes(*its) for its in needs.attention)
    for dim, params in needs.attention:
        if not attention.takes(dim, params):
            reason = (
                f"the kernel takes head sizes 32, 64, 128, 256 and, with bf16 KV, 512, not {dim}"
            )
            misfits["attention" if lacks_all else f"attention with heads of {dim}"] = reason
        elif params.format.name == "float32":
            misfits["attention"] = "the kernel does not read float32 KV"
    return misfits


def _why_no_pallas(settings: Engine, device: Device) -> str | None:
    if settings.precision == "exact":
        return 'the kernels work in 16 bits, and engine.precision is "exact"'
    if device.capability < (8, 0):
        return f"the kernels are for NVIDIA GPUs since Ampere, and {device.name} is not one"
    is_hopper = device.capability == (9, 0)
    if jax.__version_info__[:3] < (least := _HOPPER_JAX if is_hopper else _OTHERS_JAX):
        version = ".".join(map(str, least))
        return (
            f"the kernels need jax {version} and so Python 3.12, and this is jax {jax.__version__}"
        )
    return None
