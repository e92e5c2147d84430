"""The runner's persistent state for each sequence. A sequence's `index` is its batch slot: its row in every table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from math import ceil

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg.images import Image
from disagg.protocol import SamplingParams
from disagg.scheduler.plan import MAX_DRAFTS, StepPlan
from disagg.settings import EngineSettings


@dataclass(slots=True)
class RequestState:
    index: int
    params: SamplingParams
    token_ids: NDArray[np.int32]  # the tokens that it arrived with; sampled tokens stay on the device
    num_prompt_tokens: int
    num_blocks: list[int]  # in each cache group
    images: tuple[Image, ...] = ()
    adapter_slot: int = 0


class RequestStates:
    def __init__(self, settings: EngineSettings, block_sizes: tuple[int, ...], device: torch.device) -> None:
        """`block_sizes` has an entry for each cache group."""
        num_groups = len(block_sizes)
        max_num_seqs = settings.max_num_seqs
        self.block_sizes = block_sizes
        self._speculates = settings.speculate is not None
        # A block table has room for the longest sequence, and then for the spare entries that rollback.py uses.
        self.first_spare_entry = ceil(settings.max_model_len / min(block_sizes))
        self.max_blocks = aligned(self.first_spare_entry + (3 + MAX_DRAFTS if self._speculates else 0))
        self._states: dict[int, RequestState] = {}
        self._free_indices = list(reversed(range(max_num_seqs)))

        # The device's tables share one buffer, so that one operation applies all of a step's changes.
        self._table_ints = max_num_seqs * self.max_blocks  # for one cache group
        self._tables_offset = aligned(1)  # padding in the state changes writes to index 0
        self._leads_offset = self._tables_offset + num_groups * self._table_ints
        self._tokens_offset = self._leads_offset + max_num_seqs
        self.tokens_per_slot = 1 + MAX_DRAFTS if self._speculates else 1
        num_ints = self._tokens_offset + (max_num_seqs + 1) * self.tokens_per_slot
        self._buffer = torch.zeros(num_ints, dtype=torch.int32, device=device)
        # For each cache group: [max_num_seqs * max_blocks]
        self.block_tables = self._buffer[self._tables_offset : self._leads_offset].view(num_groups, -1).unbind()
        self.leads = self._buffer[self._leads_offset : self._tokens_offset]  # [max_num_seqs]; see speculation.py
        # [(max_num_seqs + 1) * tokens_per_slot]: the inputs of each sequence's next decode, which are its last token
        # and then its drafts. Sampling and drafting write them, so the host need not wait.
        self.input_tokens = self._buffer[self._tokens_offset :]
        self.last_tokens = self.input_tokens[:: self.tokens_per_slot]
        self.drafts = self.input_tokens.view(-1, self.tokens_per_slot)[:, 1:]
        self.padding_index = max_num_seqs * self.tokens_per_slot  # of an input token that is always 0
        self.host_block_tables = np.zeros((num_groups, self._table_ints), np.int32)

    def __getitem__(self, sequence_id: int) -> RequestState:
        return self._states[sequence_id]

    def adapter_slots(self) -> Iterator[int]:
        return (state.adapter_slot for state in self._states.values())

    def remove(self, sequence_id: int) -> None:
        self._free_indices.append(self._states.pop(sequence_id).index)

    def update(self, plan: StepPlan) -> list[int]:
        """Applies a plan on the host. Returns the changes for `update_device`: index, value, index, value, ..."""
        for sequence_id in plan.removed_ids:
            self.remove(sequence_id)
        for new in plan.new_sequences:
            token_ids = np.frombuffer(new.token_ids, np.int32)
            index = self._free_indices.pop()
            num_blocks = [0] * len(self.block_tables)
            self._states[new.id] = RequestState(
                index, new.params, token_ids, new.num_prompt_tokens, num_blocks, new.images
            )

        changes: list[int] = []
        for chunk in plan.chunks:
            state = self._states[chunk.id]
            for group, new_blocks in enumerate(chunk.new_blocks):
                blocks = np.frombuffer(new_blocks, np.int32)
                start = state.index * self.max_blocks + state.num_blocks[group]
                self.host_block_tables[group, start : start + len(blocks)] = blocks
                state.num_blocks[group] += len(blocks)
                first_index = self._tables_offset + group * self._table_ints + start
                changes += chain.from_iterable(enumerate(blocks.tolist(), first_index))
            # Every chunk of one token runs as a decode, and reads `last_tokens`. If that token came with the sequence,
            # as a prompt's last token or prefill's first token does, it must be put there.
            if chunk.accepted_tokens:
                changes += (self._tokens_offset + state.index * self.tokens_per_slot, chunk.accepted_tokens[-1])
            elif chunk.num_tokens == 1 and chunk.start < len(state.token_ids):
                token = int(state.token_ids[chunk.start])
                changes += (self._tokens_offset + state.index * self.tokens_per_slot, token)
            if self._speculates and not chunk.max_lead:  # the scheduler has counted every accepted draft
                changes += (self._leads_offset + state.index, 0)
        return changes

    def update_device(self, changes: Tensor) -> None:
        indices, values = changes.view(-1, 2).T
        self._buffer.index_put_((indices,), values)


def aligned(num_ints: int) -> int:
    """Rounds up to 16 bytes of int32. Triton compiles a kernel again for a tensor that starts anywhere else."""
    return ceil(num_ints / 4) * 4


def aligned_slices(sizes: Sequence[int]) -> list[slice]:
    """Consecutive sections of a buffer that have these sizes, each with an aligned start."""
    starts = accumulate(map(aligned, sizes), initial=0)
    return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copies through pinned memory, as a copy from pageable memory would wait for the previous step."""
    return values if device.type == "cpu" else values.pin_memory().to(device, non_blocking=True)
