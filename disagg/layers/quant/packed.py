"""Shared by all quantized formats: converts each checkpoint layout into PackedWeight, the one that the kernels read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import ceil
from typing import ClassVar, NamedTuple

from disagg.kernels.specs import BRICK_COLUMNS, BRICK_ROWS, PackedKind, PackedWeight, packed_shape
from disagg.layers.module import WEIGHT_BYTES, Tensor, TensorSlice, WantedTensor, Weight, WeightLoader
from disagg.layers.quant.interface import ExpertMatrices, ExpertsMethod, LinearMethod, Matrix
from topology.errors import Refused


class Region(NamedTuple):
    """This rank's shard of a Matrix, as row and column ranges. A scheme uses it to work out which slices to read."""

    name: str
    num_stacked: tuple[int, ...]  # (num_experts,) if the checkpoint stacks all experts in one tensor, otherwise ()
    expert: tuple[int | slice, ...]  # (expert index,) in that case, otherwise ()
    num_rows: int  # of the whole matrix
    num_columns: int
    rows: range  # this rank's
    columns: range
    is_transposed: bool  # whether an unquantized checkpoint stores the matrix transposed

    @staticmethod
    def of(matrix: Matrix) -> "Region":
        *num_stacked, num_rows, num_columns = matrix.stored_shape
        rows, columns = (*matrix.indices[len(num_stacked) :], slice(None), slice(None))[:2]
        assert isinstance(rows, slice) and isinstance(columns, slice)
        expert = matrix.indices[: len(num_stacked)]
        own = (range(num_rows)[rows], range(num_columns)[columns])
        return Region(matrix.name, tuple(num_stacked), expert, num_rows, num_columns, *own, matrix.transposed)

    def tensor(self, suffix: str, shape: tuple[int, ...], *parts: range) -> TensorSlice:
        """A slice of one of this matrix's checkpoint tensors, such as its scales. `suffix` names the tensor."""
        slices = (slice(part.start, part.stop, part.step) for part in parts)
        return TensorSlice(self.name + suffix, (*self.num_stacked, *shape), (*self.expert, *slices))


class QuantizedRows(NamedTuple):
    """A shard in the intermediate form that every scheme returns: one value per byte, and scales for every row."""

    values: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    group_index: Tensor | None = None


@dataclass(frozen=True)
class QuantizationScheme(ABC):
    """How a checkpoint stores a quantized matrix."""

    kind: ClassVar[PackedKind]
    group_size: int = 0  # the columns that share a scale; 0 for all
    block_rows: int = 1  # the rows that share a scale
    scale_dtype: str = "float32"
    has_zeros: bool = False
    has_group_index: bool = False  # act-order (g_idx): groups are not contiguous, so each column names its group

    @abstractmethod
    def tensors(self, region: Region) -> dict[str, WantedTensor]:
        """The checkpoint slices that `read` loads, keyed by the field of QuantizedRows that each fills."""

    @abstractmethod
    def read(self, loader: WeightLoader, region: Region) -> QuantizedRows: ...

    @property
    def column_multiple(self) -> int:
        return 1 if self.has_group_index else self.group_size or 1

    def num_groups(self, region: Region) -> int:
        """The number of quantization groups per row of the unsharded matrix."""
        return ceil(region.num_columns / self.group_size) if self.group_size else 1

    def groups(self, region: Region) -> range:
        """The groups that this rank needs."""
        if self.has_group_index or not self.group_size:
            return range(self.num_groups(region))
        return covering(region.columns, self.group_size)


def covering(items: range, size: int) -> range:
    """The indices of the groups of `size` items that overlap `items`."""
    return range(items.start // size, ceil(items.stop / size))


def _write_nibbles(bricks: Tensor, first_row: int, values: Tensor) -> None:
    """Packs uint8 [rows, columns] into a 4-bit matrix, in the brick layout that kernels/specs.py describes."""
    num_rows, num_columns = values.shape
    padded = values.new_zeros(num_rows, bricks.shape[1] * BRICK_COLUMNS)
    padded[:, :num_columns] = values
    ordered = padded.view(-1, 4, 4, 4, 2).permute(0, 3, 1, 4, 2).reshape(num_rows, -1, BRICK_COLUMNS)
    rows = values.new_ones(num_rows).cumsum(0) + (first_row - 1)
    bricks[rows // BRICK_ROWS, :, rows % BRICK_ROWS] = ordered[..., ::2] | ordered[..., 1::2] << 4


class _Stack:
    """Builds one PackedWeight from matrices concatenated by rows. `count` is (experts,), or () for a linear layer."""

    def __init__(self, scheme: QuantizationScheme, matrices: Sequence[Matrix], count: tuple[int, ...] = ()) -> None:
        regions = [Region.of(matrix) for matrix in matrices]
        columns = regions[0].columns
        if columns.start % scheme.column_multiple:
            raise Refused(
                f"This TP size would split a quantization group of {regions[0].name}: a rank would have "
                f"{len(columns)} of its inputs, and they come in groups of {scheme.column_multiple}. Lower the TP size."
            )
        # If a shard's boundaries fall inside the checkpoint's scale blocks, use smaller blocks that align with them.
        edges = [each.rows.start for each in regions] + [len(each.rows) for each in regions[:-1]]
        self._block_rows = math.gcd(scheme.block_rows, *edges) if regions[0].rows.step == 1 else 1
        self._scheme = scheme
        num_rows = sum(len(each.rows) for each in regions)
        self._shape = (*count, num_rows, len(columns))
        self.num_parameters, self.num_columns = math.prod(self._shape), len(columns)
        num_groups = len(scheme.groups(regions[0]))
        if scheme.kind == "mxfp4":
            num_groups = ceil(len(columns) / BRICK_COLUMNS) * BRICK_COLUMNS // scheme.group_size
        scales = (*count, ceil(num_rows / self._block_rows), num_groups)
        self._tensors = [
            ((*count, *packed_shape(scheme.kind, num_rows, len(columns))), "uint8"),
            (scales, scheme.scale_dtype),
            (scales, "uint8") if scheme.has_zeros else None,
            ((*count, len(columns)), "int32") if scheme.has_group_index else None,
        ]

    @property
    def num_bytes(self) -> int:
        return sum(math.prod(shape) * WEIGHT_BYTES[dtype] for shape, dtype in filter(None, self._tensors))

    def wanted_tensors(self, matrices: Iterable[Matrix]) -> Iterable[WantedTensor]:
        return (each for matrix in matrices for each in self._scheme.tensors(Region.of(matrix)).values())

    def allocate(self, loader: WeightLoader) -> PackedWeight:
        values, scales, zeros, group_index = (loader.empty(*each) if each else None for each in self._tensors)
        assert values is not None and scales is not None
        if self._scheme.kind != "fp8":
            values.zero_()  # the padding rows of bricks
        scales.zero_()  # the scales of padding columns must not be NaN
        kind, group_size = self._scheme.kind, self._scheme.group_size
        return PackedWeight(kind, self._shape, self._block_rows, group_size, values, scales, zeros, group_index)

    def fill(self, loader: WeightLoader, target: PackedWeight, matrices: Sequence[Matrix]) -> None:
        """Loads one matrix at a time, to keep the peak memory low."""
        start = 0
        for matrix in matrices:
            read = self._scheme.read(loader, Region.of(matrix))
            end = start + len(read.values)
            blocks = slice(start // self._block_rows, ceil(end / self._block_rows))
            if target.kind == "fp8":
                target.values[start:end] = read.values
            else:
                _write_nibbles(target.values, start, read.values)
            target.scales[blocks, : read.scales.shape[1]] = read.scales[:: self._block_rows]
            if target.zeros is not None and read.zeros is not None:
                target.zeros[blocks] = read.zeros
            if target.group_index is not None and read.group_index is not None:
                if not 0 <= read.group_index.min() <= read.group_index.max() < target.scales.shape[1]:
                    raise Refused(f"the g_idx of {matrix.name} names a group that has no scale")
                if start and not target.group_index.equal(read.group_index):
                    raise Refused(f"the g_idx of {matrix.name} differs from that of {matrices[0].name}")
                target.group_index[:] = read.group_index
            start = end


class PackedLinear(LinearMethod):
    def __init__(self, scheme: QuantizationScheme, matrices: Sequence[Matrix]) -> None:
        self._matrices = matrices
        self._stack = _Stack(scheme, matrices)
        self.num_parameters, self.kind = self._stack.num_parameters, scheme.kind
        self.in_features = self._stack.num_columns

    def load_own_weights(self, loader: WeightLoader) -> None:
        self.weight = self._stack.allocate(loader)
        self._stack.fill(loader, self.weight, self._matrices)

    def own_tensors(self) -> Iterable[WantedTensor]:
        return self._stack.wanted_tensors(self._matrices)

    def own_weight_bytes(self) -> int:
        return self._stack.num_bytes


class PackedExperts(ExpertsMethod):
    def __init__(
        self, scheme: QuantizationScheme, local_experts: range, matrices_of: Callable[[int], ExpertMatrices]
    ) -> None:
        self._local_experts = local_experts
        self._matrices_of = matrices_of
        gate, up, down = matrices_of(0)
        self._gate_up = _Stack(scheme, [gate, up], count=(len(local_experts),))
        self._down = _Stack(scheme, [down], count=(len(local_experts),))
        self.num_parameters, self.kind = self._gate_up.num_parameters + self._down.num_parameters, scheme.kind

    def load_own_weights(self, loader: WeightLoader) -> None:
        self.gate_up = self._gate_up.allocate(loader)
        self.down = self._down.allocate(loader)
        for index, expert in enumerate(self._local_experts):
            gate, up, down = self._matrices_of(expert)
            self._gate_up.fill(loader, self.gate_up[index], [gate, up])
            self._down.fill(loader, self.down[index], [down])

    def own_tensors(self) -> Iterable[WantedTensor]:
        for gate, up, down in map(self._matrices_of, self._local_experts):
            yield from self._gate_up.wanted_tensors([gate, up])
            yield from self._down.wanted_tensors([down])

    def own_weight_bytes(self) -> int:
        return self._gate_up.num_bytes + self._down.num_bytes


class ExpandedWeight(Weight):
    """A weight that is quantized in the checkpoint, and dequantized once at load."""

    def __init__(self, scheme: QuantizationScheme, matrix: Matrix, dtype: str) -> None:
        super().__init__([matrix], dtype)
        self._stack = _Stack(scheme, [matrix])

    def load_own_weights(self, loader: WeightLoader) -> None:
        packed = self._stack.allocate(loader)
        self._stack.fill(loader, packed, self._slices)
        self.data = loader.empty(self.shape, self._dtype)
        self.data.copy_(self.kernels.expand(packed, self.data.dtype))

    def own_tensors(self) -> Iterable[WantedTensor]:
        return self._stack.wanted_tensors(self._slices)
