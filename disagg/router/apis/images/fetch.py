"""Fetches an image's URL, if its host is one of --allowed-media-domains. So must be the host of every redirect."""

import asyncio
from collections.abc import Callable, Collection

import aiohttp
from yarl import URL

from disagg.router import limits
from disagg.router.apis.images.files import BadImage, too_large

REDIRECTS = (301, 302, 303, 307, 308)
HEADERS = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "disagg"}


def check_url(text: str, allowed_hosts: Collection[str], base: URL | None = None) -> URL:
    """The parsed URL is both checked and fetched, so that no two parsers can disagree on its host."""
    subject = "redirects to" if base else "has"
    if len(text) > limits.MAX_IMAGE_URL_LENGTH:  # yarl caches the URLs that it parses
        remedy = "" if base else ". If it is base64, put data:image/png;base64, before it"
        raise BadImage(f"{subject} a URL of over {limits.MAX_IMAGE_URL_LENGTH} characters{remedy}")
    try:
        url = base.join(URL(text)) if base else URL(text)
        hosts = {url.host, url.raw_host}  # an international name has two forms
    except ValueError:
        raise BadImage(f"{subject} a malformed URL") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise BadImage(f"{subject} a URL that is not http, https or data. The server reads no local files")
    if hosts.isdisjoint(allowed_hosts):
        remedy = "Send the image as base64, or launch with --allowed-media-domains"
        raise BadImage(f"{subject} a URL on {url.host}, which the server may not fetch from. {remedy}")
    return url


async def fetch(url: URL, allowed_hosts: Collection[str], on_bytes: Callable[[int], None]) -> bytes:
    """`on_bytes` is told the size of each piece that arrives, and may raise."""
    try:
        async with (
            asyncio.timeout(limits.IMAGE_FETCH_SECONDS),
            aiohttp.ClientSession(headers=HEADERS, auto_decompress=False) as session,
        ):
            for _ in range(1 + limits.MAX_IMAGE_REDIRECTS):
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in REDIRECTS or "Location" not in response.headers:
                        return await _read(response, on_bytes)
                    url = check_url(response.headers["Location"], allowed_hosts, base=url)
    except TimeoutError:
        raise BadImage(f"was not fetched within {limits.IMAGE_FETCH_SECONDS:g} s") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise BadImage(f"could not be fetched from {url.host}: {type(error).__name__}") from None
    raise BadImage(f"redirects more than {limits.MAX_IMAGE_REDIRECTS} times")


async def _read(response: aiohttp.ClientResponse, on_bytes: Callable[[int], None]) -> bytes:
    if response.status != 200:
        raise BadImage(f"could not be fetched: {response.url.host} answered with status {response.status}")
    pieces: list[bytes] = []
    size = 0
    while max(size, response.content_length or 0) <= limits.MAX_IMAGE_BYTES:
        if not (piece := await response.content.readany()):
            return await asyncio.to_thread(b"".join, pieces)
        pieces.append(piece)
        size += len(piece)
        on_bytes(len(piece))
    raise too_large()
