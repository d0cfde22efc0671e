"""The `jaxinfer` command."""

import io
import sys
from collections.abc import Sequence

from jaxinfer.errors import EngineError, Error
from jaxinfer.platform import interrupts
from jaxinfer.platform.shortages import explained


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may say what a terminal cannot encode
        sys.stdout.reconfigure(errors="replace")
    try:
        with explained(), interrupts.ending_at_once():  # seconds, with nothing yet to clean up
            from jaxinfer.cli.app import app
            from jaxinfer.platform import allocator

            with interrupts.ending_the_process():
                allocator.own_process()
                app(arguments, prog_name="jaxinfer")
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, EngineError) else 2)
