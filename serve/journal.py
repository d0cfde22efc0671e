"""`logging.request_jsonl`: a line of JSON for each event. It never holds a prompt or a reply."""

import logging
import time
from pathlib import Path
from typing import Any

import msgspec

from jaxinfer.errors import ConfigError

log = logging.getLogger(__name__)


class Journal:
    def __init__(self, path: Path | None) -> None:
        self._path, self._is_failing = path, False
        try:
            self._append(b"")
        except OSError as error:
            raise ConfigError(f"cannot write logging.request_jsonl: {error}") from None

    def write(self, event: str, **facts: Any) -> None:
        line = msgspec.json.encode({"event": event, "time": time.time()} | facts)
        log.debug("%s", line.decode())
        try:
            self._append(line + b"\n")
        except OSError as error:
            if not self._is_failing:
                log.error("Events are being lost, as logging.request_jsonl failed: %s", error)
            self._is_failing = True
        else:
            self._is_failing = False

    def _append(self, data: bytes) -> None:
        if self._path:  # opened each time, so that the file can be rotated by moving it
            with self._path.open("ab") as file:
                file.write(data)
