"""Reads image files with Pillow: first only the header, and the pixels if an engine needs them.

These functions run on threads. Pillow releases the GIL, and the rest works on slices, so the event loop keeps running.
"""

import binascii
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256

from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from disagg.router import limits

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # of Pillow's many, as some run other programs
SLICE_CHARACTERS = 1 << 18
MAX_URL_HEADER = 256
PNG_TAIL_BYTES = 1 << 18
URL_SAFE = bytes.maketrans(b"-_", b"+/")
# What brings an image upright, for each EXIF orientation. From 5 on, its sides are swapped.
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Size = tuple[int, int]  # width, height
Source = str | bytes  # a data URL, or a fetched file


class BadImage(Exception):
    """The message completes "The image at ..."."""


def digest_of(source: Source) -> bytes:
    """A data URL is hashed as it is, so that a chat's earlier images need not be decoded."""
    if isinstance(source, bytes):
        return sha256(b"file:" + sha256(source).digest()).digest()
    digest = sha256()
    for piece in _slices(source, 0):
        digest.update(piece)
    return digest.digest()


def file_of(source: Source) -> bytes:
    if isinstance(source, bytes):
        return source
    header, comma, _ = source[:MAX_URL_HEADER].partition(",")
    if header[5:].lower().startswith(("video/", "audio/")):
        raise BadImage("is video or audio, which the built-in engine does not take")
    if not comma or not header.lower().endswith(";base64"):
        raise BadImage("is not a base64 data URL, which begins like data:image/png;base64,")
    parts, rest = [], b""
    try:
        for piece in _slices(source, len(header) + 1):
            text = rest + piece.translate(URL_SAFE, b" \t\r\n")
            whole = max(len(text) - 4, 0) // 4 * 4  # the end may be padding, or lack it
            parts.append(binascii.a2b_base64(text[:whole], strict_mode=True))
            rest = text[whole:]
        rest = rest.rstrip(b"=")
        file = b"".join([*parts, binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True)])
    except binascii.Error:
        raise BadImage("is not valid base64") from None
    if len(file) > limits.MAX_IMAGE_BYTES:
        raise too_large()
    return file


def too_large() -> BadImage:
    return BadImage(f"is larger than the limit of {limits.MAX_IMAGE_BYTES >> 20} MiB")


def read_size(file: bytes) -> Size:
    """The size of the upright image. It reads only the header, so a decompression bomb is refused at once."""
    with _opened(file) as image:
        return (image.height, image.width) if _orientation(image) >= 5 else image.size


def decode(file: bytes) -> Image.Image:
    """The first frame, upright and in RGB. Transparent parts become white, as a browser shows them."""
    with _opened(file) as image:
        orientation = _orientation(image)
        if image.mode in ("RGB", "RGBA", "CMYK"):
            # `load` would allocate the buffer while it holds the GIL, for up to 60 ms at 48 megapixels.
            image.im = Image.new(image.mode, image.size).im
        image.load()
        rgb = _as_rgb(image)
        return rgb.transpose(UPRIGHT[orientation]) if orientation in UPRIGHT else rgb


def _slices(text: str, start: int) -> Iterator[bytes]:
    return (text[at : at + SLICE_CHARACTERS].encode() for at in range(start, len(text), SLICE_CHARACTERS))


@contextmanager
def _opened(file: bytes) -> Iterator[Image.Image]:
    allowance = f"{limits.MAX_IMAGE_PIXELS // 10**6} megapixels, and {limits.MAX_IMAGE_SIDE} pixels on a side"
    try:
        image = Image.open(io.BytesIO(file), formats=FORMATS)
        if image.width * image.height > limits.MAX_IMAGE_PIXELS or max(image.size) > limits.MAX_IMAGE_SIDE:
            raise BadImage(f"has {image.width} x {image.height} pixels; the limit is {allowance}")
        if image.format == "PNG" and (exif := _trailing_exif(file)):
            image.info.setdefault("exif", exif)
        yield image
    except BadImage:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BadImage(f"has too many pixels; the limit is {allowance}") from None
    except UnidentifiedImageError:
        raise BadImage("is not a PNG, JPEG, WebP, GIF or BMP file, or its header is damaged") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise BadImage(f"is damaged: {str(error).rstrip('.')}") from None


def _trailing_exif(png: bytes) -> bytes:
    """ImageMagick writes the eXIf chunk after the pixels, where Pillow finds it only by decoding them."""
    name = png.rfind(b"eXIf", -PNG_TAIL_BYTES)
    return png[name + 4 :][: int.from_bytes(png[name - 4 : name])] if name > 0 else b""


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # viewers ignore damaged EXIF too
        # PNG's own method would decode the whole image.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if orientation in UPRIGHT:
            return int(orientation)
    return 1


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = image.point(lambda value: value / 257 + 0.5).convert("L")
        image.info.pop("transparency", None)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # inks have no fixed colours, so use the file's own profile if it works
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
            image = converted or image
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(rgba, mask=rgba)
    return white
