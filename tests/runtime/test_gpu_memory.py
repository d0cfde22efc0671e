"""What is planned for a GPU, whose driver and allocator are stood in for."""

import json
from dataclasses import replace

import jax
import pytest

from jaxinfer.config.schema import Engine
from jaxinfer.converters.random_weights import random_bundle
from jaxinfer.errors import ConfigError
from jaxinfer.layers.ranks import Ranks
from jaxinfer.platform import allocator
from jaxinfer.platform.device import Device, find_device
from jaxinfer.platform.machine import total_memory
from jaxinfer.platform.targets import TARGETS
from jaxinfer.runtime.planner import make_plan
from tests.conftest import ROOT

MIB, GIB = 2**20, 2**30
SHARE = "XLA_CLIENT_MEM_FRACTION"
H100 = Device(None, "gpu", "an H100", 71 * GIB, "9.0", 132, is_present=False)


class Gpu:
    platform, device_kind = "gpu", "a GPU"

    def __init__(self, **mebibytes):
        self._stats = {name: size * MIB for name, size in mebibytes.items()}

    def memory_stats(self):
        return self._stats


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives it a GPU of so many MiB. Returns its environment."""

    def with_gpu(total, gpu=None, **variables):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{total}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setattr("os.environ", environment := {"PATH": str(tmp_path)} | variables)
        monkeypatch.setattr(jax, "local_devices", lambda: [None, gpu or Gpu(bytes_limit=60_000)])
        return environment

    monkeypatch.setattr(jax, "device_put", lambda *_: None)
    monkeypatch.setattr(allocator, "_is_owner", False)
    monkeypatch.setattr(allocator, "_ours", {})
    monkeypatch.setattr(allocator, "is_jax_running", lambda: False)
    return with_gpu


@pytest.mark.parametrize(
    ("total", "share"), [(81_559, 0.9), (16_384, 0.875), (6_144, 0.75), ("[N/A]", 0.75)]
)
def test_a_command_takes_more_than_jax_would_and_leaves_room_outside(
    machine, command, total, share
):
    environment = machine(total)
    assert find_device(1).is_shared
    assert SHARE not in environment
    assert command("--help")[0] == 0
    assert environment[SHARE] == str(share)
    assert not find_device(1).is_shared
    assert SHARE not in allocator.given_environment()
    assert allocator.command_memory(TARGETS["h100"]._replace(mebibytes=80 * 1024)) == 72 * GIB


@pytest.mark.parametrize("name", [SHARE, "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_the_users_own_share_stands(machine, name):
    environment = machine(80_000, **{name: "0.5"})
    allocator.own_process()
    assert [key for key in environment if "FRACTION" in key] == [name]
    assert allocator.given_environment()[name] == "0.5"
    assert allocator.command_memory(TARGETS["h100"]._replace(mebibytes=80 * 1024)) == 40 * GIB


def test_a_gpu_that_uses_the_hosts_memory_need_not_report_it(machine):
    (gpu := Gpu()).device_kind = "NVIDIA GB10"
    machine("[N/A]", gpu)
    assert find_device(1).memory == int(0.75 * total_memory())


def test_a_vram_budget_caps_the_plan_and_what_jax_reserves(machine):
    environment = machine(80_000, JAXINFER_VRAM_BUDGET_MIB="20000")
    assert find_device(1).memory == 20_000 * MIB
    assert environment[SHARE] == "0.25"
    environment["JAXINFER_VRAM_BUDGET_MIB"] = "20GB"
    with pytest.raises(ConfigError, match="not a positive whole number"):
        find_device(1)


@pytest.mark.parametrize(
    ("stats", "preallocates", "expected"),
    [
        ({"pool_bytes": 54_000, "bytes_in_use": 1}, "true", 54_000),
        ({"pool_bytes": 60_000, "bytes_in_use": 16_384}, "true", 43_616),
        ({"pool_bytes": 2}, "false", 60_000),
    ],
)
def test_a_plan_has_what_jax_has_reserved_and_not_used(machine, stats, preallocates, expected):
    machine(80_000, Gpu(bytes_limit=60_000, **stats), XLA_PYTHON_CLIENT_PREALLOCATE=preallocates)
    assert find_device(1).memory == expected * MIB


def plan(shape, device=H100, ranks=None, layers=None, **settings):
    config = json.loads((ROOT / "configs" / "shapes" / f"{shape}.json").read_text())
    config |= {"num_hidden_layers": layers} if layers else {}
    engine = Engine(kernels="reference", **settings)
    return make_plan(random_bundle(shape, config), engine, device, ranks=ranks or Ranks())


def test_an_h100_runs_256_requests_and_gives_them_its_memory():
    planned = plan("qwen3-8b")
    assert planned.buckets.max_rows == 256
    assert planned.kv.bytes > 50 * GIB
    head = 151_936 * 4096 * 2
    assert planned.kv.room - planned.kv.bytes >= head  # for XLA to tune on a copy of it


def test_fewer_run_when_their_states_would_not_fit():
    planned = plan("qwen3.5-27b")
    each = planned.kv.layout.blocks_for(1024)
    assert planned.kv.layout.state_blocks > each / 2
    assert planned.buckets.max_rows == planned.kv.blocks // each // 8 * 8 < 100


@pytest.mark.parametrize(
    ("given", "rows"),
    [
        ({"context_capacity": 100 * 1024 * 8192}, 96),
        ({"context_capacity": 4 * 1024 * 8192}, 8),
        ({"context_capacity": 4 * 1024 * 8192, "max_concurrency": 300}, 300),
        ({"prefill_chunk": 128}, 64),
        ({"ranks": Ranks(tp=2, adp=2)}, 256),
        ({"device": replace(H100, platform="cpu")}, 8),
    ],
)
def test_what_else_decides_the_concurrency(given, rows):
    assert plan("qwen3-8b", layers=2, **given).buckets.max_rows == rows


def test_in_a_users_own_program_a_small_model_leaves_room_for_another():
    shared = replace(H100, is_shared=True)
    assert plan("qwen3-8b", layers=2).kv.tokens == 256 * 8192
    assert plan("qwen3-8b", shared, layers=2).kv.tokens == 256 * 2048
    assert plan("qwen3-8b", shared, layers=2, max_concurrency=256).kv.tokens == 256 * 8192
