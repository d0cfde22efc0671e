"""The folder behind the disk tier."""

import os
import shutil
from contextlib import closing

import pytest

from jaxinfer.platform.file_store import FileStore, claim, lasting_secret, stored_files

SIZE = 100  # of a file, with its checksum


def name_of(n):
    return f"{n:032x}-{0:032x}"


def fill(store, numbers):
    for n in numbers:
        store.later(lambda n=n: store.write(name_of(n), [bytes(SIZE - 16)], n * 10**9))
    store.wait()


def kept(folder):
    return sorted(int(path.name[:32], 16) for path, _ in stored_files(folder))


def test_two_writers_share_the_capacity_and_a_smaller_one_trims_at_its_start(tmp_path):
    with closing(FileStore(tmp_path, 5 * SIZE)) as a, closing(FileStore(tmp_path, 5 * SIZE)) as b:
        for n in range(1, 9, 2):
            fill(a, [n])
            fill(b, [n + 1])
        assert kept(tmp_path) == [4, 5, 6, 7, 8]
    with closing(FileStore(tmp_path, 2 * SIZE)) as store:
        store.wait()
        assert (kept(tmp_path), store.size) == ([7, 8], 2 * SIZE)


def test_it_makes_room_on_a_disk_that_fills_and_says_when_it_cannot(tmp_path, monkeypatch, caplog):
    def usage(_, real=shutil.disk_usage):
        return real(tmp_path)._replace(total=0, free=room - SIZE * len(kept(tmp_path)))

    room = 3 * SIZE
    monkeypatch.setattr(shutil, "disk_usage", usage)
    with closing(FileStore(tmp_path, 2**20)) as store:
        fill(store, range(1, 6))
        assert (kept(tmp_path), store.errors) == ([3, 4, 5], 0)
        room = 0
        fill(store, [6, 7])
        assert (store.errors, caplog.text.count("its disk is full")) == (2, 1)


def test_it_goes_on_when_its_folder_is_deleted_and_after_it_is_closed(tmp_path):
    claim(folder := tmp_path / "store")
    fill(store := FileStore(folder, 2**20), [1])
    shutil.rmtree(folder)
    assert store.read(name_of(1)) is None
    store.close()
    fill(store, [2])
    assert (kept(folder), folder.stat().st_mode & 0o777, store.errors) == ([2], 0o700, 0)


def test_nothing_of_another_users_is_trusted(tmp_path, monkeypatch):
    secret = lasting_secret(tmp_path)
    assert secret == lasting_secret(tmp_path) != lasting_secret(tmp_path / "other")
    with closing(FileStore(tmp_path, 2**20)) as store:
        fill(store, [1])
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert store.read(name_of(1)) is None
    assert lasting_secret(tmp_path) != secret
    with pytest.raises(PermissionError, match="another user"):
        claim(tmp_path)
