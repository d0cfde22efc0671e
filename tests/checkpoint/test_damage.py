"""No value comes from damaged files, and nothing is read only to be checked."""

import errno
import os
import shutil
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxinfer
from jaxinfer.checkpoint import reader
from jaxinfer.checkpoint.bundle import ModelInfo
from jaxinfer.checkpoint.reader import read_checkpoint
from jaxinfer.checkpoint.writer import write_checkpoint
from jaxinfer.config.schema import Model
from jaxinfer.converters.conversion import convert
from jaxinfer.converters.weights import Weight, bare_bundle
from jaxinfer.errors import OutOfReach
from jaxinfer.loader import cache_folder
from jaxinfer.loader.sources import open_model
from jaxinfer.quant.pieces import Piece
from jaxinfer.runtime.network_plan import NetworkPlan
from tests.checkpoint.test_released import IDS, RELEASED

EXACT = {"precision": "exact"}
VALUES = {
    name: np.random.default_rng(seed).normal(size=shape).astype(np.float32)
    for seed, (name, shape) in enumerate(
        {"matrix": (1500, 1536), "vision.matrix": (64, 64), "tables.0.0": (100, 32)}.items()
    )
}


def damage(folder, values):
    """Flips a bit where those are stored, and leaves the file's size and times as they were."""
    for path in filter(os.path.isfile, folder.rglob("*")):
        status, data = path.stat(), path.read_bytes()
        if (at := data.find(np.asarray(values).tobytes())) >= 0:
            with path.open("r+b") as file:
                os.pwrite(file.fileno(), bytes([data[at] ^ 1]), at)
            return os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    raise AssertionError("they are not stored")


def embedding_row(bundle):
    return bundle.read_piece("embed_tokens.weight", Piece()).parts["values"][3]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    weights = {name: Weight.of(values) for name, values in VALUES.items()}
    folder = tmp_path_factory.mktemp("whole") / "checkpoint"
    write_checkpoint(bare_bundle(ModelInfo("whole", "none", {}), weights), folder, lambda _: None)
    return folder


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "copy")


@pytest.fixture
def conversion(tiny_copy):
    open_model(Model(str(tiny_copy)))
    return next(c.path for c in cache_folder.conversions() if c.source == str(tiny_copy))


def indices(size):
    ends = st.integers(0, size)
    spans = st.builds(range, ends, ends).map(list)
    return st.none() | (spans | st.lists(st.integers(-1, size - 1), max_size=6)).map(np.int64)


@settings(max_examples=40)
@given(indices(1500), indices(1536))
def test_a_checked_piece_is_what_numpy_takes(whole, rows, columns):
    expected = np.pad(VALUES["matrix"], (0, 1))  # index -1 is padding
    expected = expected[slice(-1) if rows is None else rows]
    expected = expected[:, slice(-1) if columns is None else columns]
    found = read_checkpoint(whole).read_piece("matrix", Piece(rows, columns))
    np.testing.assert_array_equal(found.parts["values"], expected)


def test_damage_concerns_only_the_rank_that_reads_it(copy):
    damage(copy, VALUES["matrix"][-1, -8:])
    bundle = read_checkpoint(copy)
    for piece in (Piece(np.arange(750)), Piece(None, np.arange(768)), Piece(np.array([0, 700]))):
        assert bundle.read_piece("matrix", piece).decode()[0, 0] == VALUES["matrix"][0, 0]
    for piece in (Piece(), Piece(None, np.arange(768, 1536)), Piece(np.array([0, 1499]))):
        with pytest.raises(jaxinfer.Error, match=r"copy is damaged.*matrix\.values does not match"):
            bundle.read_piece("matrix", piece)


def test_an_unused_tower_and_a_table_are_not_read(copy):
    damage(copy, VALUES["vision.matrix"][5])
    damage(copy, VALUES["tables.0.0"][7])
    bundle = read_checkpoint(copy)
    assert list(dict(bundle.without("vision.").without("tables.").read_tensors())) == ["matrix"]
    for prefix, other in permutations(["vision.", "tables."]):
        with pytest.raises(jaxinfer.Error, match=f"is damaged.*: {other}"):
            list(bundle.without(prefix).read_tensors())


def test_a_table_is_checked_by_the_row(copy):
    table, rows = read_checkpoint(copy).read_piece("tables.0.0", Piece()), np.array([6, 8, 99])
    damage(copy, VALUES["tables.0.0"][7])
    np.testing.assert_array_equal(table.take_rows(rows).decode(), VALUES["tables.0.0"][rows])
    with pytest.raises(jaxinfer.Error, match="is damaged"):
        table.take_rows(np.array([7]))
    os.truncate(copy / "tables" / "0.0.values", 0)
    with pytest.raises(jaxinfer.Error, match=r"0\.0\.values is truncated"):
        table.take_rows(rows)


def test_damaged_checksums_are_worked_out_again(copy):
    (copy / "checksums").write_bytes(b"\1" * 100)
    found = {name: tensor.decode() for name, tensor in read_checkpoint(copy).read_tensors()}
    np.testing.assert_equal(found, VALUES)


def test_a_shortage_is_not_taken_for_damage(conversion, tiny_copy, monkeypatch):
    def run_out(_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    bundle = open_model(Model(str(tiny_copy)))
    monkeypatch.setattr(reader, "open_tree", run_out)
    with pytest.raises(OutOfReach, match="Too many open files"):
        embedding_row(bundle)
    assert not (conversion / "damaged").exists()


@pytest.mark.parametrize("flaw", ["weights", "truncated", "manifest", "tokenizer", "provenance"])
def test_a_damaged_conversion_is_made_again(conversion, tiny_copy, llm, flaw):
    def edit(name, old, new):
        text = (conversion / name).read_text()
        assert old in text
        (conversion / name).write_text(text.replace(old, new))

    if flaw == "weights":
        damage(conversion, embedding_row(read_checkpoint(conversion)))
    elif flaw == "truncated":
        os.truncate(max(conversion.glob("weights/0/**/d/*"), key=os.path.getsize), 10)
    elif flaw == "manifest":
        edit("manifest.json", "10000.0", "10900.0")
    elif flaw == "tokenizer":
        edit("tokenizer.json", "<|turn|>", "<|burn|>")
    else:
        edit("provenance.json", "{", "[")
    with jaxinfer.load(tiny_copy, engine=EXACT) as loaded:
        asked = [{"role": "user", "content": "$"}]  # which is that row's token
        np.testing.assert_array_equal(loaded.logits(asked), llm.logits(asked))
    assert not (conversion / "damaged").exists()


def test_the_command_line_converts_again_too(conversion, tiny_copy, command):
    arguments = "run", tiny_copy, "--prompt", "$", "--set=generation.max_tokens=4"
    expected = command(*arguments)[:2]
    damage(conversion, embedding_row(read_checkpoint(conversion)))
    assert command(*arguments)[:2] == expected and expected[0] == 0


def test_a_users_damaged_checkpoint_is_refused_in_one_message(tiny, tmp_path, command):
    convert(Model(str(tiny)), out := tmp_path / "mine")
    damage(out, embedding_row(read_checkpoint(out)))
    before = sorted(out.rglob("*"))
    code, said, error = command("run", out, "--prompt", "hi")
    assert (code, said, error.count("\n")) == (2, "", 1)
    assert f"{out} is damaged" in error and sorted(out.rglob("*")) == before


@pytest.mark.parametrize("was_opened", [False, True])
@pytest.mark.parametrize(
    ("format", "name"), [(1, "embed_tokens.weight"), (2, "embed_tokens.weight"), (2, "tables.1.1")]
)
def test_damage_to_a_released_format(tmp_path, monkeypatch, format, name, was_opened):
    folder = shutil.copytree(RELEASED / f"format-{format}", tmp_path / "mine")
    row = read_checkpoint(folder).read_piece(name, Piece(np.array([3]))).parts["values"]
    if was_opened:  # then it is never read whole again
        monkeypatch.delattr(reader._Reader, "_read_all")
    else:
        monkeypatch.setenv("JAXINFER_CACHE", str(tmp_path / "cache"))
    damage(folder, row)
    with pytest.raises(jaxinfer.Error, match=r"mine is damaged.*match its checksum"):
        list(read_checkpoint(folder).read_tensors())


def test_a_damaged_row_of_a_table_stops_the_model(tmp_path, hasty, caplog):
    folder = shutil.copytree(RELEASED / "format-2", tmp_path / "mine")
    with jaxinfer.load(folder, engine=EXACT) as llm:
        for path in (folder / "tables").iterdir():
            path.write_bytes(bytes(path.stat().st_size))
        for _ in range(2):
            with pytest.raises(jaxinfer.Error, match="mine is damaged"):
                llm.logits(IDS)
    assert "Traceback" not in caplog.text


def test_a_lack_of_temporary_files_is_not_taken_for_damage(whole, tmp_path, monkeypatch):
    plain, odd = (shutil.copytree(whole, tmp_path / name) for name in ("a b+c@d", "[a]"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    found = read_checkpoint(plain).read_piece("matrix", Piece()).decode()
    np.testing.assert_array_equal(found, VALUES["matrix"])
    with pytest.raises(OutOfReach, match="temporary link"):
        read_checkpoint(odd).read_piece("matrix", Piece())


def test_a_closed_folder_is_not_taken_for_damage(copy, monkeypatch):
    def scandir(path, usual=os.scandir):
        if str(path).endswith("/d"):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return usual(path)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(OutOfReach, match="Permission denied"):
        read_checkpoint(copy)


def test_a_conversion_that_another_start_replaces_is_opened_again(
    conversion, tiny_copy, llm, monkeypatch
):
    def replace_first(plan, usual=NetworkPlan.load_weights):
        monkeypatch.undo()
        shutil.rmtree(conversion)
        return usual(plan)

    monkeypatch.setattr(NetworkPlan, "load_weights", replace_first)
    with jaxinfer.load(tiny_copy, engine=EXACT) as loaded:
        np.testing.assert_array_equal(loaded.logits([1, 2]), llm.logits([1, 2]))
