"""Stand-ins for the GPU's back end, in plain JAX. They pickle, so a child process can have one."""

import ctypes
import time
from dataclasses import dataclass

import jax
import numpy as np

from jaxinfer.ops.reference import Reference
from jaxinfer.quant.float8 import round_inputs


def _rounded(x, weight):
    if not getattr(weight.format, "fp8_inputs", False):
        return x
    codes, scales = round_inputs(x)
    return codes.astype(np.float32) * scales


@dataclass(frozen=True)
class Rounding(Reference):
    """It honours `fp8_inputs`."""

    def _products(self, x, weights, count):
        return super()._products(_rounded(self.evaluate(x, count), weights[0]), weights, count)

    def _grouped(self, x, stacks, tiles, tokens):
        rounded = _rounded(self.evaluate(x, tiles.sizes.sum()), stacks[0])
        return super()._grouped(rounded, stacks, tiles, tokens)


@dataclass(frozen=True)
class Faulty(Rounding):
    """Its "matmul" kernel has that fault."""

    fault: str = ""
    kernels: tuple[str, ...] = ("matmul", "attention", "sampling")

    def _has(self, fault, kernel="matmul"):
        return self.fault == fault and kernel in self.kernels

    def _products(self, x, weights, count):
        products = super()._products(x, weights, count)
        if self._has("crash"):
            ctypes.string_at(0)
        if self._has("last row"):
            products = [product.at[count - 1].multiply(-1) for product in products]
        if self._has("fp8") and getattr(weights[0].format, "fp8_inputs", False):
            products = [product[:, ::-1] for product in products]
        return [product * (1.1 if self._has("scale") else 1) for product in products]

    def paged_attention(self, q, kv_cache, pages, params, **more):
        if self._has("tower", "attention") and not params.causal:
            params = params._replace(causal=True)
        return super().paged_attention(q, kv_cache, pages, params, **more)

    def sample(self, logits, draws, *, greedy):
        return super().sample(logits, draws, greedy=greedy or self._has("greedy", "sampling"))


def acting(phase, act, device, enter):
    """A trial that does one thing in that phase."""
    enter(phase)
    if act == "hang":
        time.sleep(600)
    if act == "exhaust":
        jax.numpy.zeros(2**46).block_until_ready()
    if act == "raise":
        raise ValueError("no such\nlayout")
    print("passed: what a library prints is no report")
    return act
