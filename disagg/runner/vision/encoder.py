"""Runs the vision tower as step plans say, and holds its outputs. Only a pipeline's first stage has one."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from math import isqrt

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from disagg.images import BATCH_PATCHES, CHANNELS, Image
from disagg.layers.context import Pausing
from disagg.models.base import Decoder
from disagg.models.vision import VisionConfig
from disagg.runner.forward import Forward
from disagg.runner.request_state import to_device
from disagg.runner.vision.towers import TOWERS
from disagg.scheduler.plan import Encode, ImagePlan
from kv_transfer.tensor import TORCH_DTYPES

# cuDNN's attention would stall the engine to build a plan for each new image size.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
WARM_UP_TOKENS = (16, 256, 2048)  # cuBLAS loads other kernels for other sizes


class ImageEncoder:
    def __init__(self, model: Decoder, config: VisionConfig, device: torch.device) -> None:
        self._tower = TOWERS[config.family](model, config)
        self._config = config
        self._dtype = TORCH_DTYPES[model.context.dtype]
        self._device = device
        self._encoding: Iterator[None] = iter(())  # the rest of the latest image's layers
        self.embeddings: dict[bytes, Tensor] = {}  # each is [an image's last tokens, hidden]

    def run(self, plan: ImagePlan) -> Iterator[None]:
        """Launches one of the tower's layers for each item."""
        for key, rows in list(self.embeddings.items()):
            if key not in plan.cached:
                del self.embeddings[key]
            elif len(rows) > plan.cached[key]:
                self.embeddings[key] = rows[-plan.cached[key] :].clone()
        for encodes in self._batches(plan.encodes):
            if encodes[0].pixels:
                self._encoding = self._encode(encodes)
            for _ in range(encodes[0].num_layers):
                with self._attention_backends():
                    next(self._encoding, None)
                yield

    def warm_up(self) -> None:
        shape = self._config.shape
        for num_tokens in WARM_UP_TOKENS:
            side = isqrt(min(num_tokens, shape.max_tokens))
            size = side * isqrt(shape.patches_per_token) * shape.patch_size
            if self._tower.has_fixed_size:
                size = self._config.sizes["image_size"]
            image = Image(0, side * side, b"", size, size)
            encode = Encode(b"", image, shape.num_layers, (bytes(image.num_bytes),))
            for _ in self.run(ImagePlan((encode,), (), {}, 0)):
                pass
        self.clear()

    def clear(self) -> None:
        """Frees the outputs, and the activations of an image that is part-way through the tower."""
        self.embeddings.clear()
        self._encoding = iter(())

    def _attention_backends(self) -> AbstractContextManager[object]:
        return sdpa_kernel(ATTENTION_BACKENDS) if self._device.type == "cuda" else nullcontext()

    def _batches(self, encodes: tuple[Encode, ...]) -> Iterator[list[Encode]]:
        """Groups whole images of one size, as small tiles would be bound by kernel launches."""
        shape = self._config.shape
        batch: list[Encode] = []
        for encode in encodes:
            can_join = (
                self._tower.has_fixed_size and batch and batch[0].num_layers == encode.num_layers == shape.num_layers
            )
            if batch and not (can_join and (len(batch) + 1) * shape.num_patches(encode.image) <= BATCH_PATCHES):
                yield batch
                batch = []
            batch.append(encode)
        if batch:
            yield batch

    def _encode(self, encodes: list[Encode]) -> Pausing[None]:
        outputs = yield from self._tower.encode(torch.stack(list(map(self._upload, encodes))))
        for encode, rows in zip(encodes, outputs, strict=True):
            self.embeddings[encode.key] = rows.clone() if len(encodes) > 1 else rows  # a view would keep the others

    def _upload(self, encode: Encode) -> Tensor:
        """The image's normalized pixels, [height, width, 3]."""
        image = encode.image
        pixels = torch.empty(image.num_bytes, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        np.concatenate([np.frombuffer(piece, np.uint8) for piece in encode.pixels], out=pixels.numpy())
        pixels = pixels.to(self._device, non_blocking=True).view(image.height, image.width, CHANNELS)
        scale, offset = to_device(torch.tensor([image.scale, image.offset]), self._device)
        return pixels.float().mul_(scale).add_(offset).to(self._dtype)


class AfterEncoding:
    """A forward pass that first runs the tower's layers, one at each `advance`."""

    def __init__(self, layers: Iterator[None], forward: Forward) -> None:
        self.batch = forward.batch
        self._layers = layers
        self._forward = forward

    @property
    def hidden(self) -> Tensor:
        return self._forward.hidden

    @property
    def num_layers_done(self) -> int:
        return self._forward.num_layers_done

    @property
    def finished(self) -> bool:
        return self._forward.finished

    def advance(self) -> None:
        for _ in self._layers:
            return
        self._forward.advance()
