"""Pictures as files hold or name them, and as a model is given them: upright, in RGB, and no larger than a limit."""

import base64
import binascii
import hashlib
import io
import os
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from crucible_hydra.data.files.objects import picture_bytes
from crucible_hydra.errors import BrokenRowError, DataError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 50_000_000
MAX_PIXELS = 64_000_000
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")
_BASE64_STARTS = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")  # PNG, JPEG, GIF and WebP.
_ORIENTATION = 0x0112
_SIDEWAYS = (5, 6, 7, 8)


@dataclass(frozen=True)
class Picture:
    file_hash: bytes
    size: tuple[int, int]
    """The width and height as sent."""
    content: Callable[[], bytes] = field(compare=False, repr=False)
    """Gives the file as it was found."""
    path: Path | None = field(default=None, compare=False)

    @classmethod
    def of(cls, value: Any, max_side: int, folder: Path | None = None, *, fetch: bool = False) -> "Picture":
        """From bytes, a data URL or a Pillow image. A path needs a `folder`, and a URL needs `fetch`."""
        if isinstance(value, Picture):
            return value
        path = picture_path(value, folder)
        try:
            content = file_content(path) if path else embedded_content(value, fetch=fetch)
            size = _checked_size(content, max_side)
        except BrokenRowError as error:
            raise BrokenRowError(f"the picture {f'{path!s:.300} ' if path else ''}{error}") from None
        source = partial(file_content, path) if path else partial(bytes, content)
        return cls(hashlib.sha256(content).digest(), size, source, path)

    @property
    def digest(self) -> bytes:
        """Stands for what `read` gives."""
        return hashlib.sha256(self.file_hash + repr(self.size).encode()).digest()

    def data_url(self) -> str:
        kind = "png" if (content := self.read()).startswith(b"\x89PNG") else "jpeg"
        return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"

    def read(self) -> bytes:
        """A PNG or JPEG file."""
        try:
            if hashlib.sha256(content := self.content()).digest() != self.file_hash:
                raise BrokenRowError("has changed")
        except BrokenRowError as error:
            where = self.path or "in the data"
            raise DataError(f"The picture {where} {error}, though it was read before. Put it back.") from None
        with _opened(content) as image:
            is_upright = image.getexif().get(_ORIENTATION, 1) == 1
            is_plain = image.mode == "RGB" and not image.has_transparency_data and image.format in ("PNG", "JPEG")
            if is_upright and is_plain and image.size == self.size:
                return content
            is_photo = image.format in ("JPEG", "MPO")
            _as_sent(image, self.size).save(sent := io.BytesIO(), "JPEG" if is_photo else "PNG", quality=95)
            return sent.getvalue()


def picture_path(value: Any, folder: Path | None) -> Path | None:
    """The file that a value names, if files may be read."""
    value = _inner(value)
    if folder is None or not isinstance(value, str | Path) or _scheme(value) in ("data", "http", "https"):
        return None
    written = str(value).strip()
    written = unquote(written.removeprefix("file://")) if _scheme(written) == "file" else written
    path = folder / os.path.expanduser(written)  # noqa: PTH111  Path's raises for a name like ~old.png.
    return folder / written.replace("\\", "/") if "\\" in written and file_stamp(path) is None else path


def file_stamp(path: Path) -> list[int] | None:
    """Changes when the file does. None if there is none."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def file_content(path: Path) -> bytes:
    if file_stamp(path) is None or not path.is_file():
        raise BrokenRowError("is missing")
    try:
        with path.open("rb") as file:
            return _bounded(iter(partial(file.read, 1 << 20), b""))
    except OSError as error:
        raise BrokenRowError(f"cannot be read ({error.strerror})") from None


def embedded_content(value: Any, *, fetch: bool) -> bytes:
    value = picture_bytes(_inner(value))
    if isinstance(value, bytes):
        return _bounded([value])
    if (scheme := _scheme(value)) == "data":
        try:
            return _bounded([base64.b64decode(value.partition(",")[2])])
        except (binascii.Error, ValueError):
            raise BrokenRowError("is not valid base64") from None
    if scheme in ("http", "https") and fetch:
        return _download(value.strip())
    if scheme in ("http", "https"):
        raise BrokenRowError("is a URL, which is fetched only for data files, with data.fetch_images=true")
    raise BrokenRowError(f"must be given as a data URL or as bytes here, but is {repr(value)[:40]}")


class EmbeddedPictures:
    """The pictures inside a source. They are unpacked when the first is needed, into a folder that ends with us."""

    def __init__(self, contents: Callable[[], Iterable[bytes]]) -> None:
        self._contents = contents
        self._lock = threading.Lock()
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def content(self, file_hash: bytes) -> Callable[[], bytes]:
        return _Unpacked(self, file_hash)

    def path(self, file_hash: bytes) -> Path:
        with self._lock:
            if self._folder is None:
                folder = tempfile.TemporaryDirectory(prefix="crucible-pictures-")
                for content in self._contents():
                    Path(folder.name, hashlib.sha256(content).hexdigest()).write_bytes(content)
                self._folder = folder
        return Path(self._folder.name, file_hash.hex())


@dataclass(frozen=True)
class _Unpacked:
    pictures: EmbeddedPictures
    file_hash: bytes

    def __call__(self) -> bytes:
        return file_content(self.pictures.path(self.file_hash))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (file_content, self.pictures.path(self.file_hash))


def _inner(value: Any) -> Any:
    """Takes the picture out of the objects in which `datasets`, OpenAI, Anthropic, Bedrock and Gemini wrap it."""
    while isinstance(value, Mapping):
        if isinstance(data := value.get("data"), str) and _scheme(data) != "data":
            return f"data:,{data}"
        if isinstance(data := value.get("bytes"), str):
            return f"data:,{data}"
        value = next((value[key] for key in ("bytes", "data", "source", "url", "path") if value.get(key)), None)
    is_base64 = isinstance(value, str) and value.startswith(_BASE64_STARTS) and "." not in value
    return f"data:,{value}" if is_base64 else value


def _scheme(value: Any) -> str:
    return value[:20].strip().partition(":")[0].lower() if isinstance(value, str) and ":" in value[:20] else ""


def _bounded(blocks: Iterable[bytes]) -> bytes:
    content = bytearray()
    for block in blocks:
        if len(content) + len(block) > MAX_BYTES:
            raise BrokenRowError(f"is larger than the limit of {MAX_BYTES:,} bytes; save it smaller")
        content += block
    return bytes(content)


def _download(url: str) -> bytes:
    import httpx

    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=30) as response:
            if not response.is_success:
                raise BrokenRowError(f"cannot be fetched (status {response.status_code})")
            return _bounded(response.iter_bytes())
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise BrokenRowError(f"cannot be fetched ({type(error).__name__})") from None


@contextmanager
def _opened(content: bytes) -> Iterator["Image"]:
    from PIL import Image, UnidentifiedImageError

    too_large = BrokenRowError(f"has more than the limit of {MAX_PIXELS:,} pixels; save it smaller")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BrokenRowError(f"is none of {', '.join(_FORMATS)}; convert it") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BrokenRowError(f"is damaged or cut off ({error})") from None


def _checked_size(content: bytes, max_side: int) -> tuple[int, int]:
    """Decodes the picture too, so that damage is found before anything is paid."""
    with _opened(content) as image:
        # Pillow turns a TIFF itself.
        is_sideways = image.getexif().get(_ORIENTATION) in _SIDEWAYS and image.format != "TIFF"
        width, height = image.size[::-1] if is_sideways else image.size
        image.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
        image.load()
    scale = min(max_side / max(width, height), 1)
    return max(round(width * scale), 1), max(round(height * scale), 1)


def _as_sent(image: "Image", size: tuple[int, int]) -> "Image":
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Converting would clip 16 bits at 255.
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    sent = image.convert("RGB").resize(size, Image.Resampling.LANCZOS)
    sent.info.clear()  # The colour profile and the EXIF data were those of the original.
    return sent
