"""Sources that would be read wrongly, or at a cost far beyond their size."""

import base64
import io
import socket
import struct
import threading
import time
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from jaxinfer.errors import MediaError
from jaxinfer.multimodal import images, sources
from jaxinfer.multimodal.audio import read_audio
from jaxinfer.platform.machine import peak_memory, release_freed_memory
from tests.support.speech import RATE, recorded

DATA = bytes(range(256)) * 2
TEXT = base64.b64encode(DATA).decode()


def test_each_spelling_of_base64_is_read_and_damage_is_refused():
    others = [base64.urlsafe_b64encode(DATA).decode(), base64.encodebytes(DATA).decode()]
    for text in [TEXT, TEXT.rstrip("="), quote(TEXT, safe=""), *others]:
        assert sources.read(f"data:;base64,{text}", ()) == DATA
    for text in [TEXT + TEXT, TEXT.replace("+", "*"), f"é{TEXT}"]:
        with pytest.raises(MediaError, match="base64 is not valid"):
            sources.read(f"data:;base64,{text}", ())


@contextmanager
def answering(pieces):
    def answer():
        with suppress(OSError), listener.accept()[0] as client:
            client.recv(9999)
            for piece in pieces:
                client.sendall(piece)
                time.sleep(0.01)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ([b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nabc"], "6 bytes early"),
        ([b"HTTP/1.1 200 OK\r\na: ", *[b"a"] * 60_000], "takes more than"),
        ([b"HTTP/1.1 200 OK\r\n\r\n", *[b"a"] * 60_000], "takes more than"),
    ],
    ids=["cut short", "endless headers", "endless body"],
)
def test_a_download_that_does_not_end_well(monkeypatch, pieces, message):
    monkeypatch.setattr(sources, "_SECONDS", 1.5 if pieces[1:] else 30)
    with answering(pieces) as host, pytest.raises(MediaError, match=message):
        sources.read(f"http://{host}/", [host])


def test_a_jpeg_of_endless_scans():
    Image.new("CMYK", (64, 64)).save(file := io.BytesIO(), "JPEG", progressive=True)
    data = file.getvalue()
    assert images.open_image(data).size == (64, 64)
    with pytest.raises(MediaError, match="more than 100 scans"):
        images.open_image(data[:-2] + data[data.rindex(b"\xff\xda") : -2] * 100 + data[-2:])


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
def test_a_sounds_huge_cover_is_not_unpacked():
    def chunk(text):
        return struct.pack(">I", len(text) - 4) + text + struct.pack(">I", zlib.crc32(text))

    side = 6000  # 144 MB
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">II5B", side, side, 8, 6, 0, 0, 0))
    png += chunk(b"IDAT" + zlib.compress(bytes(side * (1 + 4 * side)), 1)) + chunk(b"IEND")
    cover = b"\0image/png\0\3\0" + png
    frame = b"APIC" + struct.pack(">IH", len(cover), 0) + cover
    tag = b"ID3\3\0\0" + bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0)) + frame
    mp3 = recorded(np.zeros(RATE, "f"), "mp3", "libmp3lame")
    release_freed_memory()  # which could hold the cover unnoticed
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_memory()
    assert np.array_equal(*(np.concatenate([*read_audio(x, None)]) for x in (tag + mp3, mp3)))
    assert peak_memory() - before < 70e6
