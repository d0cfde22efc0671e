"""The manual's examples run as they are written, and its links and quoted messages are real.

A page's examples run in order, and share their variables. One that cannot run here follows a line
`<!-- not run: REASON -->`, and is only parsed. Two things differ from a reader's terminal: a server
takes a free port, and the files that an example takes for granted are made by `READERS_FILES`.
"""

import ast
import io
import os
import re
import shlex
import shutil
import subprocess
import tomllib
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
import typer
from markdown_it import MarkdownIt

from jaxinfer.cli.app import app
from jaxinfer.config import Layer, flag_layer
from jaxinfer.config.loading import read_config
from tests.conftest import ROOT, SMOLLM
from tests.serve.conftest import serving
from tests.support.adapters import save_adapter
from tests.support.gguf_files import save_gguf
from tests.support.onnx_files import build_onnx
from tests.support.speech import real_whisper
from tests.support.vision import film, picture, save_seeing

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
DEFAULT_URL = "http://127.0.0.1:8080"

# Each takes the path to make, and a way to get fixtures. The three models have random weights.
READERS_FILES = {
    "configs": lambda path, _: path.symlink_to(ROOT / "configs"),
    "talk.wav": lambda path, get: shutil.copy(get("data") / "audio/jfk.wav", path),
    "sample.txt": lambda path, _: shutil.copy(ROOT / "docs/getting-started.md", path),
    "photo.jpg": lambda path, _: picture(96, 96).save(path),
    "clip.mp4": lambda path, _: path.write_bytes(
        film([picture(64, 64)] * 4, format="mp4", codec="libx264", pixels="yuv420p")
    ),
    "sql-lora": lambda path, get: save_adapter(get("smollm"), path, target_modules=["q_proj"]),
    "model.gguf": lambda path, get: save_gguf(get("tiny"), path),
    "model-int4": lambda path, get: build_onnx(get("tiny"), path, "int4"),
    "qwen3-vl": lambda path, _: save_seeing(path, "qwen3_vl"),
}


@dataclass
class Example:
    language: str
    code: str
    runs: bool


@cache
def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def examples_of(page):
    tokens = tokens_of(page)
    return [
        Example(token.info, token.content, not re.match(r"<!-- not run: \w", before.content))
        for before, token in pairwise(tokens)
        if token.type == "fence"
    ]


def runnable(page):
    return [e for e in examples_of(page) if e.runs and e.language in ("python", "sh")]


def commands_of(script):
    """The words of each command. A backslash or an open quote carries one over to the next line."""
    pending = ""
    for line in script.replace("\\\n", "").splitlines(keepends=True):
        try:
            words = shlex.split(pending := pending + line, comments=True)
        except ValueError:
            continue
        pending = ""
        if words:
            yield words
    assert not pending


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reader")


@pytest.fixture(scope="module")
def server_of(tmp_path_factory):
    """Gives the URL of a model's server, which all pages share."""
    with ExitStack() as servers:
        yield cache(
            lambda model: (
                servers.enter_context(serving(model, tmp_path_factory.mktemp("log") / "log")).url
            )
        )


class Reader:
    """Follows one page. Until it starts a server, that of "Getting started" is taken to be up."""

    def __init__(self, fixture):
        self.fixture, self.served, self.variables = fixture, SMOLLM, {}

    def follow(self, example):
        if SMOLLM in example.code:
            self.fixture("smollm")
        if "openai/whisper-tiny" in example.code:
            real_whisper("tiny")
        for name, make in READERS_FILES.items():
            if name in example.code and not Path(name).exists():
                make(Path(name).absolute(), self.fixture)
        if example.language == "python":
            exec(self.addressed(example.code), self.variables)
        else:
            for words in commands_of(example.code):
                self.run([self.addressed(word) for word in words])

    def addressed(self, text):
        if DEFAULT_URL not in text:
            return text
        return text.replace(DEFAULT_URL, self.fixture("server_of")(self.served))

    def run(self, words):
        match words:
            case ["jaxinfer", "serve", *arguments]:
                [self.served] = arguments
                self.fixture("server_of")(self.served)
            case ["jaxinfer", *arguments, ">", file]:
                Path(file).write_text(self.jaxinfer(arguments))
            case ["jaxinfer", *arguments]:
                self.jaxinfer(arguments)
            case ["curl", *_]:
                bare = {"PATH": os.environ["PATH"], "HOME": str(Path.cwd())}
                subprocess.run([*words, "--fail-with-body"], env=bare, check=True, timeout=120)
            case _:
                pytest.fail(f"these tests cannot run {words[0]}")

    def jaxinfer(self, arguments):
        command, typed = self.fixture("command"), b"Hi\n" * (arguments[0] == "chat")
        self.fixture("monkeypatch").setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed)))
        self.fixture("capsys").readouterr()
        status, out, err = command(*arguments)
        assert status == 0, err
        assert out, err
        return out


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)], ids=name_of)
def test_the_examples_run(page, folder, request, monkeypatch):
    monkeypatch.chdir(folder)
    reader = Reader(request.getfixturevalue)
    for example in runnable(page):
        reader.follow(example)


def test_each_guide_opens_with_an_example_that_runs():
    for page in ROOT.glob("docs/guides/*.md"):
        after_the_title = tokens_of(page)[3]
        assert after_the_title.content == runnable(page)[0].code, page


def check_command(name, *arguments):
    command = typer.main.get_command(app).commands[name]
    parsed = command.make_context(name, list(arguments)).params
    read_config(flag_layer(parsed["overrides"] or []))


@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page)], ids=name_of)
def test_the_other_examples_parse(page):
    for example in examples_of(page):
        assert example.language in ("python", "sh", "toml", "json", "text")
        if example.language == "toml":
            read_config(Layer(name_of(page), tomllib.loads(example.code)))
        elif example.language == "python":
            ast.parse(example.code)
        elif example.language == "sh" and not example.runs:
            subprocess.run(["sh", "-n"], input=example.code, text=True, check=True)
            for program, *arguments in commands_of(example.code):
                if program == "jaxinfer":
                    check_command(*arguments)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    tokens = tokens_of(page)
    titles = [tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = (page.parent / path).resolve() if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def test_every_link_resolves():
    links = [
        (page, span.attrs["href"])
        for page in PAGES
        for token in tokens_of(page)
        for span in token.children or []
        if span.type == "link_open" and "://" not in span.attrs["href"]
    ]
    assert [f"{name_of(page)}: {link}" for page, link in links if not resolves(page, link)] == []


def test_troubleshooting_quotes_messages_that_the_source_has():
    texts = "\n".join(
        node.value
        for package in ("jaxinfer", "converters", "serve")
        for file in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    quoted = re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert quoted
    assert [q for q in quoted if not all(part.strip() in texts for part in q.split("…"))] == []
