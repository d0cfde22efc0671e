"""This machine, standing in for another."""

import getpass
import os
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.programs import find_program


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running_sshd(tmp_path):
    """Gives its address, and a PATH on which `ssh` has a key for it."""
    daemon = find_program("sshd")
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name])
    with suppress(OSError):
        Path("/run/sshd").mkdir(exist_ok=True)  # which it needs as root
    port, keys = free_port(), tmp_path / "user.pub"
    options = [f"ListenAddress=127.0.0.1:{port}", f"AuthorizedKeysFile={keys}", "PidFile=none"]
    options += ["StrictModes=no", "PasswordAuthentication=no", "UsePAM=yes"]
    command = [daemon, "-De", "-f", "/dev/null", "-h", tmp_path / "host"]
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
    (client := tmp_path / "bin" / "ssh").parent.mkdir()
    client.write_text(
        f"#!/bin/sh\nexec {find_program('ssh')} -F /dev/null -i {tmp_path}/user "
        f'-o UserKnownHostsFile={tmp_path}/known "$@"'
    )
    client.chmod(0o700)
    flags = [f"-o{option}" for option in options]
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE) as process:
        assert b"listening" in process.stderr.readline()
        address = f"ssh://{getpass.getuser()}@127.0.0.1:{port}"
        try:
            yield address, f"{client.parent}:{os.environ['PATH']}"
        finally:
            process.terminate()
