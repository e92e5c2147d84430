"""How each family resizes an image and spells it in a prompt, by the settings and rules of transformers' processors.

The prompt's tokens follow from a file's size alone. The router only resizes: the engine normalizes the pixels and cuts
them into patches on its device, so a quarter or less of the processor's bytes cross the socket.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from math import ceil, isqrt
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from disagg.checkpoint.hub import read_optional_json
from disagg.images import CHANNELS
from disagg.models.vision import Family, VisionConfig
from disagg.router.apis.images.files import Size
from disagg.router.errors import Json

QWEN_MAX_ASPECT = 200  # its processor refuses more, so we stretch the short side
STRIP_WIDTH = 256  # in pixels
STRIP_THREADS = 4


class Layout(NamedTuple):
    text: str  # it replaces the template's placeholder, and has one slot token for each tile
    steps: tuple[Size, ...]  # the image is resized to each of these in turn
    tile: Size
    tile_tokens: int
    num_tiles: int = 1


class ImageProcessor(ABC):
    """One model version's. It is thread-safe."""

    placeholder: str  # the token that the chat template writes for an image
    inline: str  # all that it writes, for messages in which it would leave an image out

    def __init__(self, folder: Path, config: VisionConfig, token_text: Callable[[int], str | None]) -> None:
        """Raises ValueError if the tokenizer or the processor's settings do not suit the tower."""
        missing = [token for token in config.tokens if token is not None and not token_text(token)]
        if missing:
            raise ValueError(f"its tokenizer lacks the image token {missing[0]}")
        self._config = config
        self._slot, self._start, self._end = ("" if each is None else token_text(each) or "" for each in config.tokens)
        self.slot_id = config.tokens.slot
        self.placeholder = self.inline = self._slot
        self.control_tokens = set(filter(None, (self._slot, self._start, self._end)))

        nested = read_optional_json(folder / "processor_config.json").get("image_processor")
        self._settings = settings = self._load(nested or read_optional_json(folder / "preprocessor_config.json"))
        self._resample = Image.Resampling(settings.resample)
        mean, std = (settings.image_mean, settings.image_std) if settings.do_normalize else (0.0, 1.0)
        factor = settings.rescale_factor if settings.do_rescale else 1.0
        self.scale = tuple(np.broadcast_to(factor / np.array(std), CHANNELS).tolist())
        self.offset = tuple(np.broadcast_to(-np.array(mean) / np.array(std), CHANNELS).tolist())
        self.layout((640, 480), 1 << 20)  # so that bad settings show now

    @abstractmethod
    def _load(self, settings: Json) -> Any:
        """transformers' processor, for a checkpoint's settings, which may be empty."""

    @abstractmethod
    def layout(self, size: Size, max_model_len: int) -> Layout: ...

    def tile_digest(self, file_digest: bytes, layout: Layout, tile: int) -> bytes:
        """It covers the settings, which are not part of the weights' fingerprint."""
        return sha256(
            file_digest + repr((layout.steps, layout.tile, tile, int(self._resample), self.scale, self.offset)).encode()
        ).digest()

    def tiles(self, image: Image.Image, layout: Layout) -> list[bytes]:
        """Each is uint8 [height, width, 3]. If there are several, the last shows the whole image."""
        for size in layout.steps:
            image = _resize(image, size, self._resample)
        if layout.num_tiles == 1:
            return [image.tobytes()]
        width, height = layout.tile
        corners = [(x, y) for y in range(0, image.height, height) for x in range(0, image.width, width)]
        tiles = [image.crop((x, y, x + width, y + height)) for x, y in corners]
        return [tile.tobytes() for tile in (*tiles, image.resize(layout.tile, self._resample))]


def _resize(image: Image.Image, size: Size, resample: Image.Resampling) -> Image.Image:
    """The same pixels as `image.resize`, which uses one core.

    Qwen rounds the sides to multiples of 32, which changes only the height of most screenshots. The columns are then
    independent, so strips of them are resized in parallel.
    """
    if image.size == size:
        return image
    if image.width != size[0] or image.width <= STRIP_WIDTH:
        return image.resize(size, resample)
    resized = Image.new("RGB", size)

    def resize_strip(left: int) -> None:
        strip = image.crop((left, 0, min(left + STRIP_WIDTH, image.width), image.height))
        resized.paste(strip.resize((strip.width, size[1]), resample), (left, 0))

    with ThreadPoolExecutor(STRIP_THREADS, "resize") as threads:
        list(threads.map(resize_strip, range(0, image.width, STRIP_WIDTH)))
    return resized


class SmolVlmProcessor(ImageProcessor):
    def _load(self, settings: Json) -> Any:
        from transformers.models.idefics3 import image_processing_pil_idefics3 as library

        self._fit = library.get_resize_output_image_size
        defaults = {"size": {"longest_edge": 4 * self._config.sizes["image_size"]}}
        return library.Idefics3ImageProcessorPil.from_dict(defaults | settings)

    def layout(self, size: Size, max_model_len: int) -> Layout:
        side, settings = self._config.sizes["image_size"], self._settings
        if settings.do_resize:
            height, width = self._fit(np.broadcast_to(0, size[::-1]), settings.size["longest_edge"])
            size = (width, height)
        columns = rows = 1
        if settings.do_image_splitting:
            along = ceil(max(size) / side)
            across = max(ceil(int(along * side * min(size) / max(size)) / side), 1)
            columns, rows = (along, across) if size[0] >= size[1] else (across, along)
        fake = "<fake_token_around_image>"
        text = f"{fake}<global-img>{self._slot}{fake}"
        if columns * rows > 1:
            lines = (
                "".join(f"{fake}<row_{y + 1}_col_{x + 1}>{self._slot}" for x in range(columns)) for y in range(rows)
            )
            text = "\n".join([*lines, "", text])
        steps = (size, (columns * side, rows * side))
        return Layout(text, steps, (side, side), self._config.shape.max_tokens, text.count(self._slot))


class QwenProcessor(ImageProcessor):
    def _load(self, settings: Json) -> Any:
        from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as library

        self.inline = f"{self._start}{self._slot}{self._end}"
        self._fit = library.smart_resize
        published = dict(
            size=dict(shortest_edge=1 << 16, longest_edge=1 << 24), image_mean=[0.5] * 3, image_std=[0.5] * 3
        )
        return library.Qwen2VLImageProcessorPil.from_dict(settings or published)

    def layout(self, size: Size, max_model_len: int) -> Layout:
        """An image that would fill the whole context is scaled down to half of it."""
        layout = self._within(size, self._config.shape.max_tokens)
        return layout if layout.tile_tokens < max_model_len else self._within(size, max(max_model_len // 2, 1))

    def _within(self, size: Size, max_tokens: int) -> Layout:
        shape, areas = self._config.shape, self._settings.size
        side = shape.patch_size * isqrt(shape.patches_per_token)
        most = min(areas["longest_edge"], max_tokens * side**2)
        width, height = (max(length, ceil(max(size) / QWEN_MAX_ASPECT)) for length in size)
        height, width = self._fit(height, width, side, min(areas["shortest_edge"], most), most)
        # Rounding the short side up can exceed the limit.
        width = min(width, max(max_tokens // (height // side), 1) * side)
        height = min(height, max_tokens // (width // side) * side)
        return Layout(self._slot, ((width, height),), (width, height), width * height // side**2)


class Gemma3Processor(ImageProcessor):
    def _load(self, settings: Json) -> Any:
        from transformers.models.gemma3 import image_processing_pil_gemma3 as library

        self.placeholder = self.inline = self._start
        return library.Gemma3ImageProcessorPil.from_dict(settings)

    def layout(self, size: Size, max_model_len: int) -> Layout:
        square = (self._config.sizes["image_size"],) * 2
        return Layout(f"\n\n{self._start}{self._slot}{self._end}\n\n", (square,), square, self._config.shape.max_tokens)


class Gemma4Processor(ImageProcessor):
    def _load(self, settings: Json) -> Any:
        from transformers.models.gemma4 import image_processing_pil_gemma4 as library

        self._fit = library.get_aspect_ratio_preserving_size
        return library.Gemma4ImageProcessorPil.from_dict(settings)

    def layout(self, size: Size, max_model_len: int) -> Layout:
        patch, pooling = self._config.sizes["patch_size"], self._config.sizes["pooling_kernel_size"]
        height, width = self._fit(size[1], size[0], patch, self._settings.max_soft_tokens * pooling**2, pooling)
        num_tokens = width * height // (patch * pooling) ** 2
        return Layout(f"{self._start}{self._slot}{self._end}", ((width, height),), (width, height), num_tokens)


PROCESSORS: dict[Family, type[ImageProcessor]] = {
    "smolvlm": SmolVlmProcessor,
    "qwen3.5": QwenProcessor,
    "gemma3": Gemma3Processor,
    "gemma4": Gemma4Processor,
    "gemma4-unified": Gemma4Processor,
}
