import base64
import io
import pickle
import struct
import threading
import zlib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from PIL import Image, ImageFile

from crucible_hydra.data.files.pictures import Picture
from crucible_hydra.errors import BrokenRowError, DataError


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def sent(picture):
    image = Image.open(io.BytesIO(pickle.loads(pickle.dumps(picture)).read()))
    assert (image.mode, image.size) == ("RGB", picture.size) and image.format in ("PNG", "JPEG")
    return image


RED = saved(Image.new("RGB", (40, 20), "red"))


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (RED, (255, 0, 0)),
        (saved(Image.new("RGBA", (9, 9), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("RGB", (9, 9)), transparency=(0, 0, 0)), (255, 255, 255)),
        (saved(Image.new("P", (9, 9)), "GIF", transparency=0), (255, 255, 255)),
        (saved(Image.new("L", (9, 9), 100), "BMP"), (100, 100, 100)),
        (saved(Image.new("I;16", (9, 9), 257 * 100)), (100, 100, 100)),
        (saved(Image.new("CMYK", (9, 9), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (saved(Image.new("RGB", (9, 9), "red"), "WEBP", lossless=True), (255, 0, 0)),
    ],
    ids=["rgb", "alpha", "colour key", "palette", "grey", "16 bits", "cmyk", "webp"],
)
def test_any_mode_is_sent_in_its_own_colours(content, colour):
    assert sent(Picture.of(content, 100)).getpixel((4, 4)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_a_photo_is_turned_upright_and_fitted(kind):
    image, exif = Image.new("RGB", (80, 40), "blue"), Image.Exif()
    image.paste("red", (0, 0, 40, 40))
    exif[0x0112] = 6
    upright = sent(Picture.of(saved(image, kind, exif=exif), 40))
    assert upright.size == (20, 40) and not upright.getexif()
    assert upright.getpixel((10, 5)) == pytest.approx((255, 0, 0), abs=4)


def test_a_picture_is_its_content_wherever_it_comes_from(tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "red.png").write_bytes(RED)
    text = base64.b64encode(RED).decode()
    values = ["a/red.png", "a\\red.png", {"bytes": RED, "path": "x"}, f"data:image/png;base64,{text}", {"data": text}]
    (tmp_path / "my red.png").write_bytes(RED)
    monkeypatch.setenv("HOME", str(tmp_path))
    values += [text, "~/my red.png", (tmp_path / "my red.png").as_uri()]
    assert {Picture.of(value, 100, tmp_path) for value in values} == {Picture.of(RED, 100)}
    assert Picture.of(RED, 100).read() == RED and Picture.of(RED, 10).digest != Picture.of(RED, 100).digest
    assert sent(Picture.of(Image.new("RGB", (3, 2)), 100)).size == (3, 2)

    picture = Picture.of("a/red.png", 100, tmp_path)
    picture.path.write_bytes(RED + b" ")
    with pytest.raises(DataError, match=r"red\.png has changed"):
        picture.read()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("none.png", "none.png is missing"),
        (RED[:60], "damaged or cut off"),
        (b"<svg/>", "none of PNG"),
        ("data:,a", "base64"),
    ],
)
def test_a_broken_picture_is_named(tmp_path, value, expected):
    with pytest.raises(BrokenRowError, match=expected):
        Picture.of(value, 100, tmp_path)


@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_a_huge_picture_is_refused_without_being_decoded(monkeypatch, side):
    header = b"IHDR" + struct.pack(">II", side, side) + RED[24:29]
    monkeypatch.setattr(ImageFile.ImageFile, "load", pytest.fail)
    with pytest.raises(BrokenRowError, match="limit of 64,000,000 pixels"):
        Picture.of(RED[:12] + header + struct.pack(">I", zlib.crc32(header)) + RED[33:], 100)


def test_a_path_or_a_url_is_read_only_where_that_is_allowed(tmp_path):
    (tmp_path / "red.png").write_bytes(RED)
    with pytest.raises(BrokenRowError, match="must be given as a data URL"):
        Picture.of(str(tmp_path / "red.png"), 100)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/red.png"
        try:
            with pytest.raises(BrokenRowError, match=r"data\.fetch_images=true"):
                Picture.of(url, 100, tmp_path)
            assert Picture.of(url, 100, tmp_path, fetch=True).read() == RED
            with pytest.raises(BrokenRowError, match="status 404"):
                Picture.of(url + "x", 100, fetch=True)
        finally:
            server.shutdown()
