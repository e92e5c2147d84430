"""Schedules the vision tower: it asks the router for pixels, plans encoding, and cuts chunks around images.

Only images beyond a sequence's prefix hit are encoded, each when a chunk first reaches it. The tower's layers are
spread over as many steps as the inter-token latency target needs.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from disagg.cache.encoder_cache import EncoderCache
from disagg.cache.groups import REWRITTEN_TOKENS
from disagg.images import Image, TowerShape, first_unfinished
from disagg.protocol import EngineCounters, Pixels, PixelsWanted
from disagg.scheduler.chunking import ChunkPolicy
from disagg.scheduler.cost_model import COMPUTE_BOUND_TOKENS, StepLoad
from disagg.scheduler.outbox import Outbox
from disagg.scheduler.plan import Encode, ImagePlan, ImageUse
from disagg.scheduler.sequence import Sequence, SequenceStatus
from disagg.settings import EngineSettings

PREFETCH_BYTES = 256 << 20  # pixels that are not needed yet are asked for only up to this total
PREFETCH_IMAGES = 32  # and for only this many of a sequence's next images


class _Need(NamedTuple):
    """One of a sequence's images."""

    sequence: Sequence
    number: int  # its index in the sequence's images

    @property
    def image(self) -> Image:
        return self.sequence.images[self.number]

    @property
    def key(self) -> bytes:
        """Like KV, an image's embeddings are shared only within one tenant and one set of weights."""
        return self.sequence.block_hashes.root_hash + self.image.digest

    @property
    def is_over(self) -> bool:
        return self.sequence.status is SequenceStatus.FINISHED or self.sequence.num_computed_tokens >= self.image.end


@dataclass
class _Upload:
    asker: _Need
    missing_bytes: int
    pieces: list[bytes] = field(default_factory=list)


@dataclass
class _Encoding:
    need: _Need
    layers_done: int = 0


class ImageScheduler:
    def __init__(
        self,
        tower: TowerShape,
        settings: EngineSettings,
        chunking: ChunkPolicy,
        outbox: Outbox,
        counters: EngineCounters,
    ) -> None:
        self._tower = tower
        self._chunking = chunking
        self._outbox = outbox
        self._counters = counters
        self._cache = EncoderCache(tower.cache_tokens(settings.max_model_len), settings.block_size + REWRITTEN_TOKENS)
        self._uploads: dict[bytes, _Upload] = {}
        self._upload_bytes = 0
        self._encoding: _Encoding | None = None  # only one image is part-way through the tower, to bound activations
        self._reached: dict[int, _Need] = {}  # by sequence id: the image that its chunks have come to
        # For the next plan:
        self._encodes: list[Encode] = []
        self._uses: list[ImageUse] = []
        self._used_keys: set[bytes] = set()

    def on_pixels(self, sequence: Sequence, pixels: Pixels) -> None:
        need = _Need(sequence, pixels.image)
        upload = self._uploads.get(need.key)
        if upload and upload.asker == need and pixels.offset == need.image.num_bytes - upload.missing_bytes:
            upload.pieces.append(pixels.data)
            upload.missing_bytes -= len(pixels.data)

    def ask_for_pixels(self, sequence: Sequence, start: int, is_urgent: bool = False) -> None:
        """Asks for the images from position `start` on. If `is_urgent`, the first may exceed PREFETCH_BYTES."""
        for number in range(first_unfinished(sequence.images, start), len(sequence.images))[:PREFETCH_IMAGES]:
            need = _Need(sequence, number)
            if self._is_cached(need, start):
                continue
            if need.key in self._uploads and self._uploads[need.key].asker.is_over:
                self._take_upload(need.key)
            if need.key not in self._uploads:
                if self._upload_bytes + need.image.num_bytes > PREFETCH_BYTES and not is_urgent:
                    return
                self._upload_bytes += need.image.num_bytes
                self._uploads[need.key] = _Upload(need, need.image.num_bytes)
                self._outbox.send(sequence.owner, PixelsWanted(sequence.id, number))
            is_urgent = False

    def must_wait(self, sequence: Sequence, start: int, is_urgent: bool) -> bool:
        """Whether its next image's pixels are missing, and the text before that is too short to be worth a step."""
        number = first_unfinished(sequence.images, start)
        if number == len(sequence.images):
            return False
        self.ask_for_pixels(sequence, start, is_urgent)
        need = _Need(sequence, number)
        is_near = need.image.start - start < COMPUTE_BOUND_TOKENS
        return is_near and not (self._is_cached(need, start) or self._has_pixels(need))

    def fit_chunk(self, sequence: Sequence, load: StepLoad, num_tokens: int, has_streams: bool) -> tuple[StepLoad, int]:
        """Plans the encoding that a running sequence's next chunk needs, in a step that already has `load`.

        Returns the load with that encoding, and the chunk's final size, which may be 0.
        """
        start = sequence.num_computed_tokens
        end = start + num_tokens
        keeps_target = self._chunking.keeps_target(has_streams)
        for number in range(first_unfinished(sequence.images, start), len(sequence.images)):
            need = _Need(sequence, number)
            image = need.image
            first = max(image.start, start)
            if first >= end:
                break
            self._reached[sequence.id] = need
            if not self._is_encoded(need, start):
                before = load.with_prompt(start, first - start) if first > start else load
                load = load.with_encoding(self._encode(need, before, keeps_target) - before.encoder_flops)
                if not self._is_encoded(need, start):
                    return load, first - start
                if keeps_target:
                    end = max(first, start + self._chunking.chunk_size(load, start, end - start, has_streams))
            if self._tower.is_bidirectional and end < image.end:
                # Its tokens attend to each other, so a chunk cannot end among them. If a step has no room for a whole
                # image, the image exceeds the budget of a step that has no other prompt work.
                is_alone = first == start and not load.prompt_keys and not (keeps_target and load.encoder_flops)
                end = image.end if is_alone else first
            if end > first:
                self._cache.touch(need.key)
                self._used_keys.add(need.key)
                self._uses.append(ImageUse(sequence.id, number, need.key))
        return load, end - start

    def take_plan(self, load: StepLoad) -> ImagePlan | None:
        for key in [key for key, upload in self._uploads.items() if upload.asker.is_over]:
            self._take_upload(key)
        if not (self._encodes or self._uses):
            return None
        plan = ImagePlan(tuple(self._encodes), tuple(self._uses), dict(self._cache.kept), load.encoder_flops)
        self._encodes, self._uses, self._used_keys = [], [], set()
        self._reached = {id: need for id, need in self._reached.items() if not need.is_over}
        return plan

    def clear(self) -> None:
        """Forgets all images. The engine must be idle, and its ranks must drop their tensors too."""
        self._cache.kept.clear()
        self._uploads, self._upload_bytes, self._reached, self._encoding = {}, 0, {}, None

    def _take_upload(self, key: bytes) -> tuple[bytes, ...]:
        upload = self._uploads.pop(key)
        self._upload_bytes -= upload.asker.image.num_bytes
        return tuple(upload.pieces)

    def _has_pixels(self, need: _Need) -> bool:
        return need.key in self._uploads and not self._uploads[need.key].missing_bytes

    def _is_cached(self, need: _Need, start: int) -> bool:
        """Whether the image's tokens from `start` on have been encoded, or are being encoded."""
        return self._cache.has(need.key, need.image.end - max(need.image.start, start))

    def _is_encoded(self, need: _Need, start: int) -> bool:
        return self._is_cached(need, start) and not (self._encoding and self._encoding.need.key == need.key)

    def _encode(self, need: _Need, load: StepLoad, keeps_target: bool) -> int:
        """Finishes the image that is under way, and then starts this one. Returns the step's encoder FLOPs."""
        reached = self._reached.values()
        pinned = {each.key for each in reached if each.sequence.status is SequenceStatus.RUNNING and not each.is_over}
        if self._encoding and self._encoding.need.key not in pinned:  # no sequence waits for it any more
            del self._cache.kept[self._encoding.need.key]
            self._encoding = None
        if encoding := self._encoding:
            load = self._run_layers(encoding, self._count_layers(encoding, load, keeps_target), load)
            if self._encoding or encoding.need.key == need.key:
                return load.encoder_flops

        encoding = _Encoding(need)
        num_layers = self._has_pixels(need) and self._count_layers(encoding, load, keeps_target)
        if num_layers and self._cache.allocate(need.key, need.image.num_tokens, pinned | self._used_keys):
            self._counters.image_tokens_encoded += need.image.num_tokens
            load = self._run_layers(encoding, num_layers, load, self._take_upload(need.key))
        return load.encoder_flops

    def _count_layers(self, encoding: _Encoding, load: StepLoad, keeps_target: bool) -> int:
        num_left = self._tower.num_layers - encoding.layers_done
        if not keeps_target:
            return num_left
        return self._chunking.encoder_layers(load, self._tower.layer_flops(encoding.need.image), num_left)

    def _run_layers(
        self, encoding: _Encoding, num_layers: int, load: StepLoad, pixels: tuple[bytes, ...] = ()
    ) -> StepLoad:
        need = encoding.need
        if num_layers:
            self._encodes.append(Encode(need.key, need.image, num_layers, pixels))
            self._used_keys.add(need.key)
        encoding.layers_done += num_layers
        self._encoding = encoding if encoding.layers_done < self._tower.num_layers else None
        return load.with_encoding(num_layers * self._tower.layer_flops(need.image))
