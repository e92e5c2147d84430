"""The inputs of a step that computes image tokens: their embeddings, M-RoPE positions and bidirectional attention.

Such a step runs eagerly, so the CUDA graphs of text steps have none of this.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg.images import Image, TowerShape
from disagg.models.vision import VisionConfig
from disagg.runner.batch import Batch
from disagg.runner.forward import EagerForward
from disagg.runner.request_state import RequestStates, to_device
from disagg.runner.vision.mrope import mrope_shift, token_grid
from disagg.scheduler.plan import Chunk, StepPlan


class ImageRows(NamedTuple):
    """The tokens of one image that a chunk computes."""

    key: bytes
    image: Image
    first: int  # their first position in the sequence
    rows: slice  # in the batch
    chunk_end_row: int


def find_image_rows(plan: StepPlan, states: RequestStates) -> list[ImageRows]:
    assert plan.images
    first_rows = accumulate((chunk.num_tokens for chunk in plan.chunks), initial=0)
    chunks: dict[int, tuple[Chunk, int]] = {
        each.id: (each, row) for each, row in zip(plan.chunks, first_rows, strict=False)
    }
    found = []
    for use in plan.images.uses:
        chunk, row = chunks[use.id]
        image = states[use.id].images[use.image]
        first, end = max(image.start, chunk.start), min(image.end, chunk.end)
        rows = slice(row + first - chunk.start, row + end - chunk.start)
        found.append(ImageRows(use.key, image, first, rows, row + chunk.num_tokens))
    return found


def with_image_attention(batch: Batch, images: list[ImageRows], config: VisionConfig) -> Batch:
    """Adds to the batch's attention metadata what its image tokens need."""
    num_rows, device = len(batch.inputs.positions), batch.inputs.positions.device
    fields: dict[str, Any] = {}
    if config.has_mrope:
        fields["rope_offsets"] = to_device(torch.from_numpy(_rope_offsets(images, num_rows, config.shape)), device)
    if config.shape.is_bidirectional:
        lookahead = np.zeros(num_rows, np.int32)
        for each in images:
            lookahead[each.rows] = np.arange(each.image.end - each.first)[::-1]
        fields["lookahead"] = to_device(torch.from_numpy(lookahead), device)
    last_layer = batch.last_layer_attention and [replace(each, **fields) for each in batch.last_layer_attention]
    return replace(
        batch, attention=[replace(each, **fields) for each in batch.attention], last_layer_attention=last_layer
    )


def _rope_offsets(images: list[ImageRows], num_rows: int, shape: TowerShape) -> NDArray[np.int64]:
    """[rows, 3]. A chunk's `rope_positions` include the shifts of only those images that end before the chunk."""
    offsets = np.zeros((num_rows, 3), np.int64)
    for each in images:
        index = np.arange(each.rows.stop - each.rows.start) + each.first - each.image.start
        row, column = np.divmod(index, token_grid(each.image, shape)[1])
        offsets[each.rows] += np.stack([np.zeros_like(index), row, column], 1) - index[:, None]
        offsets[each.rows.stop : each.chunk_end_row] += mrope_shift(each.image, shape)
    return offsets


class ImageForward(EagerForward):
    """A forward pass in which the tower's outputs replace the embeddings of the image tokens."""

    def __init__(self, *arguments: Any, images: Sequence[ImageRows], embeddings: Mapping[bytes, Tensor]) -> None:
        """`embeddings` need not have the images until the pass starts."""
        super().__init__(*arguments)
        self._images = images
        self._image_embeddings = embeddings

    def _start(self) -> None:
        super()._start()
        vision = self._model.config.vision
        for each in self._images:
            rest = self._image_embeddings[each.key][each.first - each.image.end :]
            self.hidden[each.rows] = rest[: each.rows.stop - each.rows.start]
            if vision and vision.lookup_token is not None:
                self.batch.inputs.token_ids[each.rows] = vision.lookup_token
