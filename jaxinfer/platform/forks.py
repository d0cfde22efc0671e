"""A forked child has none of JAX's threads or the engine's, and would wait for them for ever."""

import os
import sys

from jaxinfer.errors import Error

_lost_threads = False


def watch() -> None:
    os.register_at_fork(after_in_child=_note)


def _note() -> None:
    global _lost_threads
    bridge = sys.modules.get("jax._src.xla_bridge")  # asking JAX would take a lock, or import it
    _lost_threads = bool(getattr(bridge, "_backends", None))


def refuse_child() -> None:
    """One that was forked before JAX started has lost nothing."""
    if _lost_threads:
        raise Error(
            "this process was forked after JAX had started, so it cannot run a model. "
            'Use threads, which share batches, or multiprocessing.get_context("spawn")'
        )
