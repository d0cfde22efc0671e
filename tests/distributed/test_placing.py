"""Where ranks and requests go."""

import shlex
import shutil
import subprocess

import pytest

from jaxinfer.config import Layer, read_config
from jaxinfer.config.schema import Node
from jaxinfer.distributed.launch import command_for
from jaxinfer.distributed.topology import topology_of
from jaxinfer.engine.request import Request
from jaxinfer.engine.routing import Router
from jaxinfer.errors import ConfigError

HERE, THERE = {"id": 0}, {"id": 1, "ssh": "me@192.0.2.11"}


def config_of(**distributed):
    return read_config(Layer("test", {"distributed": distributed}))


def test_without_ranks_the_nodes_take_equal_runs():
    config = config_of(parallel={"tp": 2, "dp": 2}, nodes=[HERE, THERE], control_host="192.0.2.10")
    topology = topology_of(config.settings)
    assert [(p.node, p.device) for p in topology.places] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert topology.replicas == [range(2), range(2, 4)]


def test_the_coordinators_own_node_is_not_reached_by_ssh():
    config = config_of(parallel={"tp": 2}, nodes=[HERE, THERE], coordinator_node=1)
    assert not topology_of(config.settings).node_of(1).ssh


@pytest.mark.parametrize(
    ("distributed", "message"),
    [
        ({"parallel": {"tp": 4, "ep": 3}}, "ep is 3, which must divide tp"),
        ({"parallel": {"tp": 2**30}}, "256 is the most"),
        ({"parallel": {"tp": 2}, "ranks": [{"rank": 0}, {"rank": 2}]}, "each of 0 to 1 once"),
        ({"parallel": {"tp": 2}, "ranks": [{"rank": 0}, {"rank": 1}]}, "2 ranks on device 0"),
        ({"ranks": [{"rank": 0, "node": 3}]}, "on node 3, which distributed.nodes lacks"),
        ({"nodes": [HERE, HERE]}, "two nodes with one id"),
        ({"nodes": [THERE]}, "coordinator_node is 0"),
        ({"nodes": [HERE, THERE]}, "control_host must be"),
        ({"nodes": [HERE, THERE | {"ssh": "-oProxyCommand=x"}]}, "needs an ssh like"),
        ({"nodes": [HERE | {"environment": {"A B": "c"}}]}, "no variable's name"),
        ({"nodes": [HERE | {"worker": "external"}]}, "fixed distributed.control_port"),
        ({"control_port": 5}, "need distributed.nodes"),
    ],
)
def test_mistakes_are_named(distributed, message):
    with pytest.raises(ConfigError, match=message):
        topology_of(config_of(**distributed).settings)


def test_the_environment_is_not_logged():
    lines = "".join(
        config_of(nodes=[HERE | {"environment": {"TOKEN": "hunter2"}}]).describe().values()
    )
    assert "TOKEN" in lines
    assert "hunter2" not in lines


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_remote_worker_gets_its_variables_as_they_are_and_on_no_command_line(tmp_path, shell):
    value, folder = "=hunter2 b; $(echo no) `echo no` 'q' \\ é \"\n\n", tmp_path / "my $folder"
    folder.mkdir()
    (tmp_path / "sh").symlink_to(shutil.which(shell))
    (folder / "jaxinfer").write_text('#!/bin/sh\nprintf "%s|" "$NAME" "$@"; /bin/cat')
    (folder / "jaxinfer").chmod(0o700)
    node = Node(1, "me@host", environment={"NAME": value, "PATH": str(folder)})
    (*ssh, remote), exports = command_for(node, 3)
    assert shlex.join(ssh).endswith("-- me@host")
    assert "hunter2" not in remote
    login = {"args": ["/bin/sh", "-c", remote], "env": {"PATH": str(tmp_path)}}
    said = subprocess.check_output(**login, input=exports + b"orders\n").decode()
    assert said == f"{value}|worker|-|--rank=3|orders\n"


def test_a_request_follows_its_prefix_until_that_lane_is_full():
    router, first, other = Router(2, rows=4, pages=100), [1] * 2000, [2] * 2000

    def adp_group(prompt, loads, salt=""):
        return router.choose(Request(prompt, 1, cache_salt=salt), loads)

    assert [adp_group(first, [0, 0]), adp_group(other, [0, 0])] == [0, 1]
    assert [adp_group([*first, 7], [3, 0]), adp_group([*other, 7], [0, 3])] == [0, 1]
    assert adp_group(first, [1, 0], salt="another tenant") == 1
    assert adp_group(first[:70], [2, 0]) == 1
    assert adp_group(other, [3, 4]) == 0
