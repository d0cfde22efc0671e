import re
import tomllib
from functools import reduce
from pathlib import Path

import pytest

from jaxinfer.config import Layer, Settings, file_layer, flag_layer, read_config
from jaxinfer.config.keys import keys_of
from jaxinfer.config.schema import Model
from jaxinfer.errors import ConfigError
from tests.conftest import ROOT


def from_file(tmp_path, text, *flags, **how):
    (tmp_path / "config.toml").write_text(text, **how)
    return read_config(file_layer(tmp_path / "config.toml"), flag_layer(flags))


def from_flags(*flags):
    return read_config(flag_layer(flags)).settings


def test_the_reference_has_every_key_at_its_default():
    path = ROOT / "configs" / "reference.toml"
    settings = read_config(file_layer(path)).settings
    assert settings == Settings(Model(settings.model.path))
    written = tomllib.loads(re.sub(r"(?m)^# (?=\w+ = )", "", path.read_text()))
    for key in keys_of(Settings):
        assert reduce(dict.get, key.split("."), written) is not None, key


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda p: p.name)
def test_our_configs_load(path):
    assert read_config(file_layer(path)).settings.model.path


def test_later_layers_win_and_each_value_knows_its_source(tmp_path):
    text = "[engine]\nmax_context = 100\nmax_concurrency = 2\n[generation.sampling]\ntop_k = 5"
    flags = ["engine.max_context=200", "engine.max_context=300", "generation.sampling.top_k=model"]
    lines = from_file(tmp_path, text, *flags).describe().values()
    assert "engine.max_context = 300 (--set)" in lines
    assert f"engine.max_concurrency = 2 ({tmp_path / 'config.toml'})" in lines
    assert "generation.sampling.top_k = model (--set)" in lines
    assert "engine.memory_headroom = 512MiB (default)" in lines


def test_the_word_default_restores_a_default_but_text_stays_text():
    settings = from_flags("server.port=1", "server.port=default", "cli.prompt=default")
    assert (settings.server.port, settings.cli.prompt) == (8080, "default")
    assert from_flags("cli.prompt=12", "server.model_id=true").cli.prompt == "12"


@pytest.mark.parametrize(
    ("written", "size"), [("8GiB", 2**33), ("1.5 kib", 1536), ("0B", 0), ("4096", 4096)]
)
def test_sizes(written, size):
    assert from_flags(f"engine.context_capacity={written}").engine.context_capacity == size


@pytest.mark.parametrize(("written", "ms"), [("5s", 5000), ("0.25s", 250), ("0ms", 0), ("70", 70)])
def test_durations(written, ms):
    assert from_flags(f"logging.stats_interval={written}").logging.stats_interval == ms


def test_a_seed_has_64_bits():
    assert (
        from_flags(f'generation.sampling.seed="{2**64 - 1}"').generation.sampling.seed == 2**64 - 1
    )


def test_paths_start_from_the_file_or_for_flags_from_the_working_folder(tmp_path):
    (tmp_path / "models" / "mine").mkdir(parents=True)
    text = '[model]\npath = "models/mine"\nchat_template = "t.jinja"'
    settings = from_file(tmp_path, text, "cli.messages=m.json").settings
    assert settings.model.path == str(tmp_path / "models" / "mine")
    assert settings.model.chat_template == tmp_path / "t.jinja"
    assert settings.cli.messages == Path.cwd() / "m.json"
    assert (
        from_file(tmp_path, '[model]\npath = "hub/id:a.gguf"').settings.model.path
        == "hub/id:a.gguf"
    )


def test_a_file_saved_on_windows(tmp_path):
    config = from_file(tmp_path, "[server]\nport = 1\n", encoding="utf-8-sig", newline="\r\n")
    assert config.settings.server.port == 1


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("engine.max_contxt=1", "did you mean engine.max_context?"),
        ("engin.threads=1", "did you mean engine.threads?"),
        ("generation.temperature=1", "did you mean generation.sampling.temperature?"),
        ("engine=1", "engine is a section"),
        ("engine.threads", "section.key=value"),
        ("engine.precision=high", "expected one of fast, exact"),
        ("engine.prefill_chunk=200", "multiple of 128"),
        ("engine.max_context=true", 'expected int, got bool, or "default"'),
        ("engine.memory_headroom=8GB", "(B, KiB, MiB, GiB, TiB)"),
        ("engine.memory_headroom=0.5B", "whole number of B"),
        ("generation.sampling.top_p=nan", "generation.sampling.top_p = nan"),
        ("adapters=folder", "a table of names and folders"),
    ],
)
def test_mistakes_are_named(flag, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        from_flags(flag)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[engine\n", "not valid TOML.*line 1"),
        ("[engin]\n", "unknown key 'engin'; did you mean engine"),
    ],
)
def test_mistakes_in_a_file(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        from_file(tmp_path, text)


def test_the_api_key_is_never_shown():
    config = read_config(flag_layer(["server.api_key=hunter2"]))
    assert "server.api_key = configured (--set)" in config.describe().values()
    assert "hunter2" not in "".join(config.describe().values())
    with pytest.raises(ConfigError) as raised:
        read_config(Layer("file", {"server": {"api_key": 123456}}))
    assert "123456" not in str(raised.value)


def test_the_manual_lists_exactly_the_keys_that_act():
    table = (ROOT / "docs/reference/configuration.md").read_text().split("\n## ")[1]
    listed = re.findall(r"^\| `([a-z_]+\.[a-z_.]+|adapters|models)`", table, re.M)
    assert listed == list(keys_of(Settings))
