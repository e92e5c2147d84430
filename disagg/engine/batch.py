"""A step plan as tensors. All of a step's integers travel to the device in one copy."""

from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg.engine.step import Chunk
from disagg.kernels.interface import Queries, Span
from disagg.models.batch import Batch


@dataclass(frozen=True)
class Shape:
    """Room for a step. Rows and tiles that the step leaves over are padding, which only touches block 0."""

    tokens: int
    singles: int
    tiles: int
    draws: int
    lone_prompt: bool = False  # all the rows are one prompt, for dense attention

    def holds(self, other: "Shape") -> bool:
        roomy = all(mine >= theirs for mine, theirs in zip(self.sections(), other.sections(), strict=True))
        return roomy and self.lone_prompt == other.lone_prompt

    def sections(self) -> list[int]:
        """Tokens, positions, slots, single tiles, other tiles, drawing rows and their tiles; then the tables."""
        return [*[self.tokens] * 3, 4 * self.singles, 4 * self.tiles, self.draws, 4 * self.draws]

    def starts(self) -> list[int]:
        # Kernels are compiled for 16-byte alignment.
        return list(accumulate((-(-size // 4) * 4 for size in self.sections()), initial=0))


class StepInputs:
    def __init__(self, chunks: tuple[Chunk, ...], block_size: int, tile_tokens: int, dense: range) -> None:
        """Prompts that start here, with a length in `dense`, get no tiles: dense attention is faster."""
        self._chunks, self._block_size = chunks, block_size
        self.spans: list[Span] = []
        self.draws: list[Span] = []
        self._singles: list[Span] = []
        self._tiles: list[Span] = []
        self._dense: list[Span] = []
        row, table = 0, 1
        for chunk in chunks:
            count = len(chunk.tokens)
            self.spans.append(span := Span(row, count, chunk.start, table))
            if count == 1:
                self._singles.append(span)
            elif chunk.start == 0 and count in dense:
                self._dense.append(span)
            else:
                self._tiles += [
                    Span(row + at, min(tile_tokens, count - at), chunk.start + at, table)
                    for at in reversed(range(0, count, tile_tokens))  # the longest work first
                ]
            if chunk.draw:
                self.draws.append(Span(row + count - 1, 1, chunk.start + count - 1, table))
            row, table = row + count, table + len(chunk.blocks) // 4
        lone = len(self._dense) == len(chunks) == 1
        self.shape = Shape(max(row, 1), len(self._singles), len(self._tiles), len(self.draws), lone)
        self.all_paged = not self._dense

    def pack(self, shape: Shape) -> NDArray[np.int32]:
        table = np.frombuffer(b"".join([bytes(4), *(chunk.blocks for chunk in self._chunks)]), np.int32)
        spans, draws = _matrix(self.spans), _matrix(self.draws)
        first_row, _, start, table_at = np.repeat(spans, spans[:, 1], axis=0).T
        positions = start + np.arange(len(start)) - first_row
        slots = table[table_at + positions // self._block_size] * self._block_size + positions % self._block_size
        tokens = np.fromiter(chain.from_iterable(chunk.tokens for chunk in self._chunks), np.int32, len(slots))
        rows = draws[:, 0].copy()
        draws[:, 0] = np.arange(len(draws))
        starts = shape.starts()
        packed = np.zeros(starts[-1] + len(table), np.int32)
        sections = (tokens, positions, slots, _matrix(self._singles), _matrix(self._tiles), rows, draws, table)
        for at, section in zip(starts, sections, strict=True):
            packed[at : at + section.size] = section.ravel()
        return packed

    def batch(self, packed: Tensor, shape: Shape, trim: bool, widest: int) -> Batch:
        sizes = [*shape.sections(), len(packed)]
        tokens, positions, slots, singles, tiles, rows, last, table = (
            packed[at : at + size] for at, size in zip(shape.starts(), sizes, strict=True)
        )
        spans, dense = self.spans, self._dense
        if shape.lone_prompt and not spans:  # padding, for a graph's capture
            spans = dense = [Span(0, shape.tokens, 0, 0)]
        queries = Queries(spans, singles.view(-1, 4), tiles.view(-1, 4), dense, table, self._block_size)
        drawing = [span._replace(row=row) for row, span in enumerate(self.draws)] if trim else []
        tail = Queries(drawing, last.view(-1, 4), tiles[:0].view(0, 4), [], table, self._block_size)
        return Batch(tokens, positions, slots, queries, rows, tail if trim else None, widest)


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory, or the copy would wait for the step before."""
    return values if device.type == "cpu" else values.pin_memory().to(device, non_blocking=True)


def _matrix(spans: list[Span]) -> NDArray[np.int32]:
    return np.array(spans, np.int32).reshape(-1, 4)
