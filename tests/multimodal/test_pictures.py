"""Files as people have them, and as nobody should."""

import io
import re
import struct
import threading
import zlib
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from jaxinfer.config.schema import Media
from jaxinfer.converters.towers import configure
from jaxinfer.errors import MediaError
from jaxinfer.multimodal.media_loader import MediaLoader
from jaxinfer.text.messages import Attachment
from tests.support.vision import encoded, film, picture

SIZES = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1}
CONFIG = configure("qwen3", SIZES | {"out_hidden_size": 64, "image_pixels": (1, 10**6)}, "test")
PHOTO = picture(64, 96)
GREY, LEVELS = PHOTO.convert("L"), np.asarray(PHOTO.convert("L"))


def media_loader(**settings):
    return MediaLoader([(CONFIG, 1000)], Media(**settings), room=4000)


def prepare(source, kind="image", using=None):
    return (using or media_loader()).prepare([Attachment(kind, source, "messages[0]")])[0]


def seconds(prepared):
    """As the prompt states them, to a tenth."""
    return list(map(float, re.findall(r"<(\S+) seconds>", prepared.text)))


def turned():
    (exif := Image.Exif())[0x0112] = 6
    return encoded(PHOTO.rotate(90, expand=True), "JPEG", exif=exif, quality=100, subsampling=0)


def half_clear():
    (image := PHOTO.convert("RGBA")).paste((9, 9, 9, 0), (0, 0, 48, 64))
    (shown := PHOTO.copy()).paste("white", (0, 0, 48, 64))
    return image, shown


CASES = {
    "EXIF rotation": (turned(), PHOTO, 4),
    "alpha": (encoded(half_clear()[0]), half_clear()[1], 0),
    "alpha in WebP": (encoded(half_clear()[0], "WEBP", lossless=True), half_clear()[1], 0),
    "grey": (encoded(GREY), GREY, 0),
    "16 bits": (encoded(Image.fromarray(LEVELS.astype(np.uint16) * 257)), GREY, 0),
    "32 bits": (encoded(GREY.convert("I"), "TIFF"), GREY, 0),
    "floats": (encoded(Image.fromarray(LEVELS / np.float32(255)), "TIFF"), GREY, 0),
    "CMYK": (encoded(PHOTO.convert("CMYK"), "JPEG", quality=100), PHOTO, 4),
    "GIF": (encoded(GREY, "GIF", save_all=True, append_images=[PHOTO]), GREY, 0),
    "a clear colour": (
        encoded(GREY.point([0] * 256), "GIF", transparency=0),
        GREY.point([255] * 256),
        0,
    ),
}


@pytest.mark.parametrize(("data", "shown", "tolerance"), CASES.values(), ids=CASES)
def test_an_image_gives_the_pixels_that_a_viewer_shows(data, shown, tolerance):
    (actual,), (expected,) = prepare(data).frames, prepare(shown.convert("RGB")).frames
    assert actual.sizes == (2, 3)
    np.testing.assert_allclose(actual.patches.astype(int), expected.patches, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("format", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("avi", "ffv1")]
)
def test_a_video_is_sampled_twice_a_second(format, codec):
    shades = [Image.new("RGB", (96, 64), (6 * n,) * 3) for n in range(40)]
    prepared = prepare(film(shades, 10, format, codec, "yuv420p"), "video")
    numbers = np.linspace(0, 39, 8).round().reshape(4, 2)
    np.testing.assert_allclose(seconds(prepared), numbers.mean(axis=1) / 10, atol=0.051)
    means = [frame.patches.mean() for frame in prepared.frames]
    np.testing.assert_allclose(means, 6 * numbers.mean(axis=1), atol=2.5)


@pytest.mark.parametrize(("format", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9")])
def test_a_screen_recording_is_sampled_by_its_clock(format, codec):
    ticks = [*range(90), *range(90, 601, 15)]  # it is busy for three seconds of twenty
    shades = [Image.new("RGB", (96, 64), (tick // 3,) * 3) for tick in ticks]
    prepared = prepare(film(shades, 30, format, codec, "yuv420p", ticks=ticks), "video")
    assert len(prepared.frames) == 20
    means = [frame.patches.mean() / 10 for frame in prepared.frames]
    np.testing.assert_allclose(seconds(prepared), means, atol=0.8)


def test_wide_pixels_are_made_square():
    data = film([picture(128, 96)] * 4, 2, "mp4", "libx264", "yuv420p", aspect=Fraction(2))
    assert {frame.sizes for frame in prepare(data, "video").frames} == {(2, 3)}


def test_an_image_that_is_not_yet_read_can_be_given_twice():
    image = Image.open(io.BytesIO(encoded(picture(1500, 1500), "JPEG")))
    first, second = media_loader(preprocess_threads=2).prepare([Attachment("image", image, "")] * 2)
    np.testing.assert_array_equal(first.frames[0].patches, second.frames[0].patches)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_video_is_turned_as_its_display_matrix_says(degrees, mirrored):
    upright = [picture(64, 96, seed) for seed in range(4)]
    stored = [
        (ImageOps.mirror(x) if mirrored else x).rotate(-degrees, expand=True) for x in upright
    ]
    data = film(stored, 2, "mov", "png", "rgb24", display=(degrees, mirrored))
    frames = prepare(data, "video").frames
    for actual, expected in zip(frames, prepare(film(upright, 2), "video").frames, strict=True):
        assert actual.sizes == (2, 3)
        np.testing.assert_array_equal(actual.patches, expected.patches)


def png_claiming(width, height):
    data = encoded(PHOTO)
    head = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + head + struct.pack(">I", zlib.crc32(head)) + data[33:]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "none of JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "none of JPEG"),
        (encoded(PHOTO)[:-200], "damaged"),
        (png_claiming(9000, 9000), "more than 67,108,864 pixels"),
        (png_claiming(10**6, 10**6), "more than 67,108,864 pixels"),
        (png_claiming(6000, 6000), "more than media.live_capacity"),
        (png_claiming(1, 500), "200 times"),
        (__file__, "must be a data: URL"),
        ("data:image/png,abc", "not in base64"),
    ],
    ids=lambda value: value[-12:] if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_undecoded(monkeypatch, data, message):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(MediaError, match=rf"the image in messages\[0\]: .*{message}"):
        prepare(data, using=media_loader(live_capacity=2**28))


def test_a_bad_video_is_refused_undecoded(monkeypatch, tmp_path):
    whole = film([PHOTO] * 9, 5, "mp4", "libx264", "yuv420p")
    (tmp_path / "a.mp4").write_bytes(whole)
    playlist = f"ffconcat version 1.0\nfile {tmp_path}/a.mp4\n".encode()
    monkeypatch.setattr(
        "jaxinfer.multimodal.videos.Video.frames", lambda *_: pytest.fail("decoded")
    )
    for data in (b"", whole[: len(whole) // 2], playlist):
        with pytest.raises(MediaError, match="damaged, or no video"):
            prepare(data, "video")
    with pytest.raises(MediaError, match=r"more than media.live_capacity"):
        prepare(whole, "video", media_loader(live_capacity=50_000))
    monkeypatch.setattr("jaxinfer.multimodal.videos.MAX_FRAMES", 8)
    with pytest.raises(MediaError, match="too long"):
        prepare(whole, "video")


def test_live_bytes_are_those_of_the_cache_and_of_requests():
    each, using = 64 * 96 * 6, media_loader(live_capacity=250_000, preprocess_threads=1)
    held = [prepare(encoded(picture(64, 96, n)), using=using) for n in range(4)]
    assert held[0].frames[0].patches.nbytes == each
    with pytest.raises(MediaError, match="taken up by the pictures of current requests"):
        prepare(encoded(PHOTO.rotate(180)), using=using)
    held.clear()
    for seed in range(20):
        latest = prepare(encoded(picture(64, 96, seed)), using=using)
    assert prepare(encoded(picture(64, 96, 19)), using=using) is latest
    uncached = media_loader(cache_capacity=0)
    assert prepare(PHOTO, using=uncached) is not prepare(PHOTO, using=uncached)


def test_pictures_wait_their_turn_for_memory():
    large = [Attachment("image", encoded(picture(900, 900, n), "JPEG"), "") for n in range(6)]
    using = MediaLoader([(CONFIG, 9)], Media(live_capacity=12 * 10**6, preprocess_threads=6), 9)
    assert len(using.prepare(large)) == 6


@pytest.mark.parametrize("size", [(16, 16), (64, 64), (120, 160), (32, 1920)])
def test_a_small_mpeg4_video(size):
    assert prepare(film([picture(*size)] * 5, 5, "mp4", "mpeg4", "yuv420p"), "video").frames


def test_a_stream_that_grows_is_not_decoded():
    parts = (film([picture(n, n)] * 5, 5, "mpegts", "libx264", "yuv420p") for n in (64, 640))
    with pytest.raises(MediaError, match="damaged"):
        prepare(next(parts) * 20 + next(parts), "video")


def test_a_long_video_is_made_to_fit():
    frames = prepare(film([PHOTO] * 900, rate=2), "video").frames
    assert 1000 < sum(frame.tokens + 16 for frame in frames) <= 4000


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, _, onward = self.path.partition("?to=")
        self.send_response(302 if onward else 200)
        self.send_header("location", onward)
        self.end_headers()
        self.wfile.write(encoded(PHOTO))

    def log_message(self, *_):
        pass


@pytest.fixture
def hosts():
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Host) as a,
        ThreadingHTTPServer(("127.0.0.1", 0), Host) as b,
    ):
        for server in (a, b):
            server.asked, server.name = [], f"127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield a, b
        a.shutdown()
        b.shutdown()


def test_urls_are_fetched_only_from_allowed_hosts(hosts):
    (allowed, other), using = hosts, media_loader(allowed_hosts=(hosts[0].name,))
    assert prepare(f"http://{allowed.name}/?to=/a.png", using=using).frames[0].tokens == 6
    for url, by in [
        (f"http://{allowed.name}/a.png", media_loader()),
        (f"http://{other.name}/a.png", using),
        (f"http://{allowed.name}@{other.name}/a.png", using),
        (f"http://{allowed.name}/?to=http://{other.name}/a.png", using),
    ]:
        with pytest.raises(MediaError, match=r"media.allowed_hosts does not have"):
            prepare(url, using=by)
    with pytest.raises(MediaError, match="neither http nor https"):
        prepare(f"http://{allowed.name}/?to=file:///a.png", using=using)
    assert (len(allowed.asked), other.asked) == (4, [])
