from pathlib import Path

import pytest

from jaxinfer.platform import numa
from jaxinfer.platform.huge_pages import allocate

MAPS = Path("/proc/self/numa_maps")


@pytest.mark.skipif(not MAPS.exists(), reason="this system knows no NUMA")
def test_weights_are_interleaved_if_there_are_several_nodes(monkeypatch, caplog):
    nodes = numa.usable_nodes()
    assert nodes
    monkeypatch.setattr(numa, "usable_nodes", lambda: nodes | {999})  # Linux leaves that one out
    memory = allocate(2**22)
    (line,) = (n for n in MAPS.read_text().splitlines() if f"{memory.ctypes.data:x} " in n)
    assert "interleave:" in line or "Operation not permitted" in caplog.text  # as in a container
