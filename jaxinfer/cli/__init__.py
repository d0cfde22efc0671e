"""The `jaxinfer` command.

A command imports the engine only once it has read its settings, so that help and mistakes are
answered without JAX.
"""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence

from jaxinfer.errors import EngineError, Error
from jaxinfer.platform import interrupts
from jaxinfer.platform.shortages import explained

_YOUNG_OBJECTS = 50_000  # between collections. Imports make a million, and next to no garbage


def main(arguments: Sequence[str] | None = None) -> None:
    gc.set_threshold(_YOUNG_OBJECTS)
    atexit.register(gc.freeze)  # Python would walk them all once more
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may say what a terminal cannot encode
        sys.stdout.reconfigure(errors="replace")
    try:
        with explained(), interrupts.ending_at_once():  # with nothing yet to clean up
            from jaxinfer.cli.app import app
            from jaxinfer.platform import allocator

            with interrupts.ending_the_process():
                allocator.own_process()
                app(arguments, prog_name="jaxinfer")
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, EngineError) else 2)
