"""Speculative decoding on the device. Nothing here waits for it, so the next step is planned while this one runs.

In a step with k drafts, a drafter writes k tokens after each sequence's last token. The model computes all 1 + k rows,
and the sampler draws a token after each. Sampling noise depends only on the seed, the position and the token, so a
draft is accepted exactly when it equals the token that was drawn in its place, and the text is unchanged.

The scheduler plans the next step as if no draft were accepted. The number that were is the sequence's "lead" over that
plan. It stays on the device, where `apply_leads` adds it to the next step's positions.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from disagg.kernels import kernels_for
from disagg.kernels.interface import QuerySpan
from disagg.runner.batch import Batch
from disagg.runner.key_splits import SPAN_INTS, SPLIT_INTS
from disagg.runner.request_state import RequestState, RequestStates
from disagg.scheduler.plan import StepPlan

LENGTH, POSITION, TABLE_OFFSET = map(QuerySpan._fields.index, ("length", "position", "table_offset"))


class Drafter:
    """Guesses each sequence's next tokens. A wrong guess costs time, and nothing else."""

    def propose(self, plan: StepPlan) -> None:
        """Writes `plan.num_drafts` tokens for each of the plan's sequences to `RequestStates.drafts`."""
        raise NotImplementedError

    def add(self, state: RequestState) -> None:
        """A sequence has taken a batch slot."""

    def on_tokens(self, request_indices: Tensor, positions: Tensor, token_ids: Tensor) -> None:
        """Tokens have been sampled; all three are [tokens]. Those after a rejected draft are later replaced."""

    def capture_graphs(self, on_progress: Callable[[], None]) -> None:
        """Called once at start, if the engine uses CUDA graphs."""


def count_accepted(drafts: Tensor, sampled: Tensor, limits: Tensor | None) -> Tensor:
    """How many of each sequence's drafts are accepted, as int32 [sequences].

    drafts is [sequences, k] and sampled is [sequences, 1 + k]. `limits` [sequences] caps the result.
    """
    num_accepted = (drafts == sampled[:, :-1]).cumprod(1).sum(1)
    return (num_accepted if limits is None else torch.minimum(num_accepted, limits)).int()


def apply_leads(batch: Batch, states: RequestStates) -> None:
    """Moves each sequence's rows forward by its lead, in place. The step's state changes must have been applied."""
    inputs, kernels = batch.inputs, kernels_for(states.leads.device)
    is_real = batch.slot_mappings[0] >= states.block_sizes[0]  # padding must keep writing to block 0
    for positions in filter(len, (inputs.positions, inputs.rope_positions)):
        kernels.add_leads(positions, inputs.table_offsets, states.leads, states.max_blocks, is_real)
    for slots, table, block_size in zip(batch.slot_mappings, states.block_tables, states.block_sizes, strict=True):
        kernels.find_slots(slots, inputs.positions, inputs.table_offsets, table, block_size, is_real)

    passes = (batch.attention[0], *(batch.last_layer_attention or ())[:1])  # all cache groups share their spans
    sections = [inputs.decode_splits.view(-1, SPLIT_INTS), inputs.sequences.view(-1, SPAN_INTS)]
    if batch.last_layer_attention:
        sections.append(inputs.sample_splits.view(-1, SPLIT_INTS))
    sections += [metadata.shared.own_splits for metadata in passes if metadata.shared]
    for spans in sections:
        kernels.add_leads(spans[:, POSITION], spans[:, TABLE_OFFSET], states.leads, states.max_blocks, None)

    if not inputs.positions.is_cuda:  # the CPU's attention reads a list of spans
        leads = states.leads.tolist()
        for metadata in passes:
            metadata.spans[:] = [
                span._replace(position=span.position + leads[span.table_offset // states.max_blocks])
                for span in metadata.spans
            ]
    if batch.halves:
        apply_leads(batch.halves.first, states)
        apply_leads(batch.halves.second, states)
