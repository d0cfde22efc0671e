"""Before a GPU first runs a kernel for a model, it must match the reference on a small input."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.device import Device
from jaxinfer.fingerprint import fingerprint
from jaxinfer.ops.backend import Attending, DeltaHeads, Needs, Pages, StatePlace
from jaxinfer.ops.pallas import recurrence
from jaxinfer.ops.pallas.backend import PallasKernels
from jaxinfer.ops.reference import Reference
from jaxinfer.pallas_kernels.attention import HEAD_DIMS
from jaxinfer.quant import Floats, Format, Tensor
from jaxinfer.storage import cache_folder, digest

_TOLERANCE = 0.02  # of the largest result. Rounding gives a tenth of this, and a fault far more

Trial = Callable[[Reference], list[Any]]


def find_faults(kernels: PallasKernels, device: Device, needs: Needs) -> dict[str, str]:
    """By the name of each kernel that cannot be used, why not."""
    faults = {}
    trials = [("matmul", partial(_products, f)) for f in needs.formats if not isinstance(f, Floats)]
    trials += [("matmul", partial(_experts, format)) for format in needs.expert_formats]
    for heads, page_floats in needs.delta_rules:
        if reason := recurrence.why_not(heads, page_floats):
            faults["delta rule"] = reason
        trials.append(("delta rule", partial(_delta_rule, heads._replace(keys=1, values=2))))
    trials += [("balance", partial(_balance, size)) for size in needs.balances]
    lacks_all = not any(dim in HEAD_DIMS for dim, _ in needs.attention)
    for dim, how in needs.attention:
        if dim not in HEAD_DIMS:
            reason = f"the kernel takes head sizes 64, 128 and 256, not {dim}"
            faults["attention" if lacks_all else f"attention with heads of {dim}"] = reason
        elif how.format.name == "float32":
            faults["attention"] = "the kernel does not read float32 KV"
        else:
            trials.append(("attention", partial(_attention, dim, how)))
    for kernel, trial in trials if device.is_present else []:
        name = digest(fingerprint(device), kernels, trial.func.__name__, trial.args)
        passed = cache_folder("executables") / name  # an empty file, which is pruned with those
        if kernel in faults or passed.exists():
            continue
        with jax.default_device(device.handle):
            fault = _try(trial, kernels)
        if fault:
            faults[kernel] = f"the {kernel} kernel failed its check on {device.name}: {fault}"
        else:
            passed.touch()
    return faults


def _try(trial: Trial, kernels: PallasKernels) -> str | None:
    """A whole chip splits a small input too finely to reuse a stage, so one core tries too."""
    wanted = trial(Reference())
    for tuning in {kernels.tuning, replace(kernels.tuning, multiprocessors=1)}:
        try:
            results = trial(replace(kernels, tuning=tuning))
        except Exception as error:  # whatever tracing, Mosaic or the driver may raise
            return f"{type(error).__name__}: {str(error)[:300]}"
        for actual, expected in zip(results, wanted, strict=True):
            difference = np.abs(actual - expected).max() / np.abs(expected).max()
            if not difference <= _TOLERANCE:
                return f"it differs from the reference by {difference:.0%}"
    return None


def _random_matrix(format: Format, shape: tuple[int, int]) -> Tensor:
    random = np.random.default_rng(shape)

    def part(name: str, like: jax.ShapeDtypeStruct) -> Any:
        if like.dtype.kind not in "iu":
            return random.uniform(0.005, 0.01, like.shape).astype(like.dtype)
        if name == "scales":  # in one byte, as an E4M3 or a power of two
            return random.integers(120, 127, like.shape, np.uint8)
        values = random.integers(256, size=like.size * like.dtype.itemsize, dtype=np.uint8)
        values[values & 0x7F == 0x7F] = 0  # no NaN
        return values.view(like.dtype).reshape(like.shape)

    return Tensor(format, shape, {n: part(n, like) for n, like in format.parts(shape).items()})


def _products(format: Format, ops: Reference) -> list[Any]:
    """Both tilings, with more chunks than stages."""
    random, shape = np.random.default_rng(0), (200, 1536 + -1536 % format.block)
    weights = [Tensor(format, shape, ops.arrange(_random_matrix(format, shape)))] * 2
    inputs = [random.standard_normal((tokens, shape[1]), np.float32) for tokens in (3, 250)]
    project = jax.jit(lambda x, weights: ops.project(x, weights, jnp.int32(len(x))))
    return [np.asarray(product) for x in inputs for product in project(x, weights)]


def _attention(dim: int, how: Attending, ops: Reference) -> list[Any]:
    """A prefill and then a decode, on scattered pages whose unused slots hold NaN."""
    random, block = np.random.default_rng(0), how.format.block(2, dim)
    arena: Any = np.full((12, *block.shape), np.iinfo(block.dtype).max, block.dtype)
    table = random.permutation(12).reshape(2, 6).astype(np.int32)
    attend, results = jax.jit(partial(ops.attend, how=how)), []
    for starts, lengths in [([0, 330, 393], [330, 63]), ([0, 1, 2], [331, 64])]:
        q, k, v = (random.standard_normal((starts[-1], n, dim), np.float32) for n in (8, 2, 2))
        pages = Pages(*(jnp.asarray(x, jnp.int32) for x in (starts, lengths, table)))
        mixed, arena = attend(q, k, v, arena, pages)
        results.append(np.asarray(mixed))
    return results


def _experts(format: Format, ops: Reference) -> list[Any]:
    """Both tilings. The inputs are small, so that two products in a row stay within float16."""
    random, side = np.random.default_rng(0), 256 + -256 % format.block
    matrix = _random_matrix(format, (3 * side, side))
    stack = replace(matrix, shape=(3, side, side))
    stacks, results = [replace(stack, parts=ops.arrange(stack))] * 3, []
    for tokens in (2, 70):
        x = random.standard_normal((tokens, side), np.float32) / np.linalg.norm(matrix.decode()[0])
        ids = np.array([random.permutation(3)[:2] for _ in x], np.int32)
        given = x, ids, np.ones(ids.shape, np.float32), stacks, np.int32(tokens)
        results.append(np.asarray(jax.jit(ops.mix_experts)(*given)))
    return results


def _delta_rule(heads: DeltaHeads, ops: Reference) -> list[Any]:
    """A prefill of more chunks than stages and then a decode, on pages that begin as NaN."""
    random, results = np.random.default_rng(0), []
    arena: Any = np.full((4, 2 * heads.value_dim, heads.key_dim), 0xFFFF, np.uint16)
    run = jax.jit(partial(ops.delta_rule, heads=heads, place=StatePlace(0, heads.head_floats)))
    for starts, lengths in [([0, 200, 203], [200, 3]), ([0, 1, 2], [201, 4])]:
        qkv = random.standard_normal((starts[-1], 2 * sum(heads[2:4])), np.float32)
        fading, beta = random.uniform(size=(2, starts[-1], 2)).astype(np.float32)
        if heads.decays_by_channel:
            fading = fading[..., None] * np.linspace(0, 2, heads.key_dim, dtype=np.float32)
        pages = Pages(*(jnp.asarray(x, jnp.int32) for x in (starts, lengths, [[2, 0], [1, 3]])))
        out, arena = run(qkv, -fading / 50, beta, arena=arena, pages=pages)
        results.append(np.asarray(out))
    return results


def _balance(size: int, ops: Reference) -> list[Any]:
    matrices = np.random.default_rng(0).uniform(size=(130, size, size)).astype(np.float32)
    return [np.asarray(jax.jit(partial(ops.balance, rounds=3, floor=1e-6))(matrices))]
