"""One rank's LoRA adapters. All stay in host memory, and those that sequences use are copied to device slots."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from math import prod

import safetensors.torch
import torch
from torch import Tensor

from disagg.checkpoint.adapter import Adapter
from disagg.kernels.specs import LoraWeights
from disagg.layers.lora import Lora, loras_of
from disagg.models.base import Decoder
from kv_transfer.tensor import TORCH_DTYPES
from topology.errors import Refused
from topology.inventory import format_size


class Adapters:
    """`add` and `keep_only` may be called from any thread."""

    def __init__(self, model: Decoder, num_slots: int, device: torch.device) -> None:
        self._loras = loras_of(model)
        size = sum(sum(lora.sizes) for lora in self._loras)
        self._slots = torch.zeros(num_slots, size, dtype=TORCH_DTYPES[model.context.dtype], device=device)
        for lora, a, b in self._matrices_in(self._slots):
            lora.weights = LoraWeights.of(a, b, lora.segments)
        self.on_host: dict[str, Tensor] = {}  # by digest, each laid out as a slot is
        self._in_slots: OrderedDict[int, str] = OrderedDict.fromkeys(range(1, num_slots + 1), "")  # LRU first

    @torch.inference_mode()
    def add(self, adapter: Adapter) -> None:
        """Takes this rank's shard of an adapter that `check_adapter` has accepted."""
        try:
            tensors = safetensors.torch.load(adapter.data)
            flat = torch.zeros(1, self._slots.shape[1], dtype=self._slots.dtype, pin_memory=self._slots.is_cuda)
        except (MemoryError, RuntimeError):  # torch's allocators raise the second
            size = format_size(self._slots[0].nbytes)
            raise Refused(f"a rank cannot get {size} of host memory for an adapter. Unload others first.") from None
        for lora, (a,), (b,) in self._matrices_in(flat):
            for matrix, (start, end, part) in zip(lora.matrices, lora.segments, strict=True):
                if module := adapter.modules.get(matrix.name):
                    rows, columns = (*matrix.indices, slice(None))[:2]
                    a[part * b.shape[1] :][: module.rank] = tensors[module.tensor_name("A")][:, columns]
                    b[start:end, : module.rank] = tensors[module.tensor_name("B")][rows].float() * module.scale
        self.on_host[adapter.digest] = flat[0]

    def keep_only(self, digests: Collection[str]) -> None:
        for digest in self.on_host.keys() - digests:
            del self.on_host[digest]

    def take_slot(self, digest: str, slots_in_use: Iterable[int]) -> int:
        """The scheduler leaves a slot for each adapter. The copy follows all launched steps on the device's stream."""
        slot = next((slot for slot, held in self._in_slots.items() if held == digest), None)
        if slot is None:
            in_use = set(slots_in_use)
            slot = next(slot for slot in self._in_slots if slot not in in_use)
            self._slots[slot - 1].copy_(self.on_host[digest], non_blocking=True)
            self._in_slots[slot] = digest
        self._in_slots.move_to_end(slot)
        return slot

    def _matrices_in(self, slots: Tensor) -> Iterator[tuple[Lora, Tensor, Tensor]]:
        """Views of slots [count, size] as each layer's A [count, ...] and B [count, ...]."""
        pieces = iter(slots.split([size for lora in self._loras for size in lora.sizes], 1))
        for lora in self._loras:
            a, b = (next(pieces)[:, : prod(shape)].unflatten(1, shape) for shape in (lora.a_shape, lora.b_shape))
            yield lora, a, b
