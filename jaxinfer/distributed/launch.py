"""Starting a worker's process, here or over ssh."""

import logging
import re
import shlex
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import msgspec

from jaxinfer.config.schema import Node
from jaxinfer.distributed.messages import Orders
from jaxinfer.errors import ConfigError
from jaxinfer.platform.allocator import given_environment

log = logging.getLogger(__name__)

_LOG_LINE = re.compile(r"\d\d:\d\d:\d\d (DEBUG|INFO|WARNING|ERROR|CRITICAL) (.*)")
_LEVELS = logging.getLevelNamesMapping()


# A shell's `read` takes one line and no more, and its `export` is no process that others could see.
_WITH_EXPORTS = 'IFS= read -r exports && eval "$exports" && exec "$@"'
_NEWLINE = """'"${IFS#??}"'"""  # within quotes. A shell's IFS begins as a space, a tab and this


def command_for(node: Node, rank: int) -> tuple[list[str], bytes]:
    """With what its standard input must begin with. Anyone on a host can read command lines."""
    default = ["jaxinfer"] if node.ssh else [sys.executable, "-P", "-m", "jaxinfer"]
    command = [*([node.worker] if node.worker else default), "worker", "-", f"--rank={rank}"]
    if not node.ssh:
        return command, b""
    remote = shlex.join(["exec", "sh", "-c", _WITH_EXPORTS, "sh", *command])  # for the login shell
    variables = shlex.join(f"{name}={value}" for name, value in node.environment.items())
    exports = "export " * bool(variables) + variables.replace("\n", _NEWLINE)
    return ["ssh", "-T", "-o", "BatchMode=yes", "--", node.ssh, remote], f"{exports}\n".encode()


class Process:
    """It ends when its standard input does, and so with us, however we end."""

    def __init__(self, node: Node, rank: int, orders: Orders, ended: Callable[[str], None]) -> None:
        (command, exports), self._rank = command_for(node, rank), rank
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**given_environment(), **({} if node.ssh else node.environment)},
                start_new_session=True,  # Ctrl-C is for us, who may have requests to finish
            )
        except OSError as error:
            raise ConfigError(f"cannot start rank {rank}: {command[0]}: {error.strerror}") from None
        given = exports + msgspec.json.encode(orders) + b"\n"
        threading.Thread(target=self._relay, args=(given, ended), daemon=True).start()

    def _relay(self, orders: bytes, ended: Callable[[str], None]) -> None:
        process, last = self._process, deque[str](maxlen=1)
        assert process.stdin
        assert process.stdout
        with suppress(OSError, ValueError):
            process.stdin.write(orders)
            process.stdin.flush()
        with process.stdout:
            for raw in process.stdout:
                line = "".join(filter(str.isprintable, raw.decode(errors="replace"))).strip()
                if found := _LOG_LINE.match(line):
                    log.log(_LEVELS[found[1]], "Rank %d: %s", self._rank, found[2])
                elif line and not line.startswith("[Gloo] Rank"):
                    last.append(line)
                    log.info("Rank %d: %s", self._rank, line)
        status = process.wait()
        how = f"has exited with status {status}" if status >= 0 else f"got signal {-status}"
        ended(how + "".join(f": {line:.300}" for line in last))

    def release(self) -> None:
        """Tells it to end now."""
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()

    def end(self, patience: float) -> None:
        try:
            self._process.wait(max(0, patience))
        except subprocess.TimeoutExpired:
            log.warning("Rank %d has not ended within distributed.shutdown_timeout", self._rank)
            self._process.kill()
            self._process.wait()
        self.release()
