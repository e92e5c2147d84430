"""One request's images: from their URLs to their tokens in the prompt, and later to the pixels that an engine wants."""

import asyncio
import struct
from array import array
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from disagg.images import Image
from disagg.lru import LruCache
from disagg.router import limits
from disagg.router.apis.images import files
from disagg.router.apis.images.fetch import check_url, fetch
from disagg.router.apis.images.files import BadImage, Source
from disagg.router.apis.images.processors import ImageProcessor, Layout
from disagg.router.errors import ApiError
from disagg.router.memory import Account
from disagg.settings import RouterSettings
from disagg.tasks import run_all

FETCHES_AT_ONCE = 8  # for one request
SIZE = struct.Struct("ii")

_decoders = ThreadPoolExecutor(limits.IMAGE_DECODE_THREADS, "image")
_recent_sizes = LruCache(16 << 20)  # by tenant and digest, so that a later turn does not even read the header


class ImageUrl(NamedTuple):
    url: str
    place: str  # in the request, such as messages.2.content.0


@dataclass
class _File:
    place: str
    source: Source
    digest: bytes
    layout: Layout
    tiles: list[bytes] | None = None  # while they are being sent


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except BadImage as problem:
        raise ApiError(400, f"The image at {place} {problem}.", place.partition(".")[0], "invalid_image") from None


class RequestImages:
    def __init__(self, processor: ImageProcessor) -> None:
        self._processor = processor
        self._files: list[_File] = []  # in the request's order, and after `texts` in the prompt's
        self._tiles: list[tuple[_File, int]] = []  # for each of `images`
        self.images: tuple[Image, ...] = ()

    async def read(self, urls: Sequence[ImageUrl], settings: RouterSettings, cache_salt: str, account: Account) -> None:
        """Fetches what is not a data URL, and reads each file's header."""
        if len(urls) > limits.MAX_IMAGES:
            raise ApiError(400, f"The request has {len(urls)} images; the limit is {limits.MAX_IMAGES}.", "messages")
        fetched = await self._fetch_all(urls, settings.allowed_media_domains, account)

        def read_headers() -> None:
            num_pixels = 0
            for url, place in urls:
                source = url if _is_data(url) else fetched[url]
                digest = files.digest_of(source)
                with _naming(place):
                    source, size = _read_size(source, (cache_salt.encode(), digest))
                    num_pixels += size[0] * size[1]
                    if num_pixels > limits.MAX_REQUEST_PIXELS:
                        raise BadImage(f"takes the request over {limits.MAX_REQUEST_PIXELS // 10**6} megapixels in all")
                self._files.append(_File(place, source, digest, self._processor.layout(size, settings.max_model_len)))

        await asyncio.to_thread(read_headers)

    def texts(self, order: list[int]) -> list[str]:
        """The text that stands for each image. `order` has the request's images as the prompt will have them."""
        self._files = [self._files[index] for index in order]
        return [file.layout.text for file in self._files]

    def expand(self, token_ids: Sequence[int], max_tokens: int) -> Sequence[int]:
        """Repeats each tile's slot token for each of its tokens, and sets `images`."""
        processor = self._processor
        ids = np.asarray(token_ids, np.uint32)
        slots = np.flatnonzero(ids == processor.slot_id)
        self._tiles = [(file, tile) for file in self._files for tile in range(file.layout.num_tiles)]
        if len(slots) != len(self._tiles):
            raise ApiError(400, "The model's tokenizer or chat template does not keep its image tokens.", "messages")
        counts = np.ones(len(ids), np.int64)
        counts[slots] = [file.layout.tile_tokens for file, _ in self._tiles]
        if counts.sum() > max_tokens:
            message = f"The prompt has {counts.sum()} tokens with its images; the limit is {max_tokens}."
            raise ApiError(400, message, "prompt", "context_length_exceeded")
        starts = (counts.cumsum() - counts)[slots].tolist()
        self.images = tuple(
            Image(
                start,
                file.layout.tile_tokens,
                processor.tile_digest(file.digest, file.layout, tile),
                *file.layout.tile[::-1],
                processor.scale,
                processor.offset,
            )
            for start, (file, tile) in zip(starts, self._tiles, strict=True)
        )
        return array("I", ids.repeat(counts).tobytes())

    def truncate(self, kept: Sequence[int]) -> None:
        """Drops the images outside these positions. The engine needs a token of text after the last."""
        start, end = (kept[0], kept[-1] + 1) if kept else (0, 0)
        pairs = zip(self.images, self._tiles, strict=True)
        inside = [(image, tile) for image, tile in pairs if image.start < end and image.end > start]
        for image, (file, _) in inside:
            if image.start < start or image.end >= end:
                raise ApiError(400, f"The prompt cannot begin or end within the image at {file.place}.", "messages")
        self.images = tuple(replace(image, start=image.start - start) for image, _ in inside)
        self._tiles = [tile for _, tile in inside]

    async def pixels(self, index: int) -> bytes:
        """Decodes and resizes one of `images`. A file's tiles are made together, and kept until the last is taken."""
        file, tile = self._tiles[index]
        tiles = file.tiles or await asyncio.get_running_loop().run_in_executor(_decoders, self._decode, file)
        file.tiles = tiles if tile < len(tiles) - 1 else None
        return tiles[tile]

    def _decode(self, file: _File) -> list[bytes]:
        with _naming(file.place):
            return self._processor.tiles(files.decode(files.file_of(file.source)), file.layout)

    async def _fetch_all(self, urls: Sequence[ImageUrl], hosts: Sequence[str], account: Account) -> dict[str, bytes]:
        """Nothing is fetched unless every URL is allowed."""
        places = {url: place for url, place in reversed(urls) if not _is_data(url)}
        for url, place in reversed(places.items()):
            with _naming(place):
                check_url(url, hosts)
        fetched: dict[str, bytes] = {}
        slots, total = asyncio.Semaphore(FETCHES_AT_ONCE), 0

        def count(num_bytes: int) -> None:
            nonlocal total
            total += num_bytes
            if total > limits.MAX_IMAGE_BODY_BYTES:
                raise BadImage(f"takes the request's fetched images over {limits.MAX_IMAGE_BODY_BYTES >> 20} MiB")
            account.set("fetched images", total)

        async def fetch_one(url: str) -> None:
            async with slots:
                with _naming(places[url]):
                    fetched[url] = await fetch(check_url(url, hosts), hosts, count)

        await run_all(map(fetch_one, places))
        return fetched


def _is_data(url: str) -> bool:
    return url[:5].lower() == "data:"


def _read_size(source: Source, key: tuple[bytes, ...]) -> tuple[Source, files.Size]:
    """Also returns the file in place of its data URL, if that had to be decoded."""
    if known := _recent_sizes.get(key):
        return source, SIZE.unpack(known)
    file = files.file_of(source)
    size = files.read_size(file)
    _recent_sizes.put(key, SIZE.pack(*size))
    return file, size
