"""Turns a finished forward pass into a step's outputs: sampled tokens, accepted drafts and logprobs."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from disagg.layers.module import even_slices
from disagg.models.base import Decoder
from disagg.protocol import SamplingParams
from disagg.runner.forward import Forward
from disagg.runner.request_state import RequestStates, to_device
from disagg.runner.sampler import (
    PendingLogprobs,
    PendingResult,
    Sampler,
    SampleRequest,
    as_sampled,
    is_plain_greedy,
    to_host,
)
from disagg.runner.speculation import Drafter, count_accepted
from disagg.scheduler.plan import MAX_DRAFT_ROWS, Chunk, StepPlan, TokenMasks
from disagg.settings import LogprobsMode

# These bound the memory of logits, and of their float32 copies, whatever the batch size.
SAMPLES_AT_ONCE = MAX_DRAFT_ROWS  # so a step with drafts is never cut
LOGPROBS_AT_ONCE = 128
PROMPT_LOGPROBS_AT_ONCE = 256


@dataclass(frozen=True)
class Step:
    plan: StepPlan
    forward: Forward
    drafts: PendingResult  # the step's draft tokens, if its masks depend on them
    has_leads: bool  # accepted drafts may have moved its positions


class StepOutputs:
    def __init__(self, model: Decoder, states: RequestStates, sampler: Sampler, drafter: Drafter | None) -> None:
        self._model = model
        self._states = states
        self._sampler = sampler
        self._drafter = drafter
        self._device = states.leads.device

    def compute(self, step: Step, masks: TokenMasks) -> PendingResult:
        """Also leaves each sequence's next input token on the device."""
        pending = PendingResult()
        row = 0
        for chunk in step.plan.chunks:
            if chunk.num_prompt_logprobs:
                pending.prompt_logprobs += self._prompt_logprobs(chunk, step.forward.hidden[row:])
            row += chunk.num_tokens
        if any(chunk.sample for chunk in step.plan.chunks):
            self._sample_tokens(step, masks, pending)
        return pending

    def _sample_tokens(self, step: Step, masks: TokenMasks, pending: PendingResult) -> None:
        batch = step.forward.batch
        num_drafts = step.plan.num_drafts
        chunks = [chunk for chunk in step.plan.chunks_with_drafts if chunk.sample]
        hidden = step.forward.hidden
        # The rows to sample already come first if the last layer was trimmed, or if every token is sampled.
        is_trimmed = batch.last_layer_attention is not None
        if not is_trimmed and len(chunks) < step.plan.num_tokens:
            hidden = hidden[batch.inputs.logits_indices[: len(chunks)]]
        hidden = hidden[: len(chunks)]
        request_indices = batch.inputs.sample_request_indices[: len(chunks)]
        batch_rows = batch.inputs.logits_indices[: len(chunks)]
        leads = self._states.leads[request_indices] if step.has_leads else None
        if masks.skipped_ids:
            if leads is not None:  # the next step must not add these again
                self._states.leads.index_fill_(0, request_indices.long(), 0)
            kept = [row for row, chunk in enumerate(chunks) if chunk.id not in masks.skipped_ids]
            if not kept:
                return
            chunks = [chunks[row] for row in kept]
            kept_rows = to_device(torch.tensor(kept), self._device)
            hidden, request_indices = hidden[kept_rows], request_indices[kept_rows]
            batch_rows = batch_rows[kept_rows] if self._drafter else batch_rows
            leads = None if leads is None else leads[kept_rows]

        states = [self._states[chunk.id] for chunk in chunks]
        requests = [
            SampleRequest(state, chunk.end - state.num_prompt_tokens, chunk.max_lead)
            for chunk, state in zip(chunks, states, strict=True)
        ]
        pending.sampled_ids = [chunk.id for chunk in chunks]
        width = 1 + num_drafts
        drafts = self._states.drafts[request_indices[::width], :num_drafts] if num_drafts else None
        num_masks = Counter(masks.sequence_ids)
        row_masks = _masks_by_row(masks, pending.sampled_ids)
        pieces = []
        for rows in even_slices(len(chunks), SAMPLES_AT_ONCE):
            own = (hidden[rows], chunks[rows], requests[rows], row_masks[rows], None if leads is None else leads[rows])
            pieces.append(self._sample_rows(*own, drafts, pending))
        token_ids = pieces[0] if len(pieces) == 1 else torch.cat(pieces)

        pending.token_ids = to_host(token_ids)
        next_inputs = token_ids.clamp(min=0)  # one more step may run after NO_TOKEN
        if self._drafter:
            self._drafter.on_tokens(request_indices, batch.inputs.positions[batch_rows] + 1, next_inputs)
        if drafts is None:
            self._states.last_tokens[request_indices] = next_inputs
        else:
            # A token counts only if its row had a mask, or its sequence needs none.
            limits = [num_masks.get(chunk.id, width) - 1 for chunk in chunks[::width]] if num_masks else []
            num_accepted = self._accept(drafts, token_ids.view(-1, width), request_indices[::width], limits)
            self._sampler.count_accepted(states[::width], next_inputs.view(-1, width), num_accepted)
            pending.num_accepted = to_host(num_accepted)

    def _sample_rows(
        self,
        hidden: Tensor,
        chunks: list[Chunk],
        requests: list[SampleRequest],
        masks: list[bytes],
        leads: Tensor | None,
        drafts: Tensor | None,
        pending: PendingResult,
    ) -> Tensor:
        """[rows, hidden] -> token ids [rows]. Adds the logprobs to `pending`."""
        if self._model.context.tp.size > 1 and all(map(is_plain_greedy, requests)):
            return self._model.greedy_tokens(hidden)
        logits = self._model.logits(hidden)
        masked_rows = [row for row, mask in enumerate(masks) if mask]
        token_ids, processed = self._sampler.sample(logits, requests, masked_rows, b"".join(masks), drafts, leads)
        pending.logprobs += self._logprobs(logits, processed, token_ids, chunks)
        return token_ids

    def _accept(self, drafts: Tensor, sampled: Tensor, request_indices: Tensor, limits: list[int]) -> Tensor:
        """Moves each sequence past its accepted drafts, and returns their number. See `count_accepted` for shapes."""
        num_accepted = count_accepted(
            drafts, sampled, to_device(torch.tensor(limits), self._device) if limits else None
        )
        self._states.last_tokens[request_indices] = sampled.gather(1, num_accepted[:, None].long())[:, 0].clamp(min=0)
        self._states.leads[request_indices] = num_accepted
        return num_accepted

    def _logprobs(
        self, raw: Tensor, processed: Tensor, token_ids: Tensor, chunks: list[Chunk]
    ) -> list[PendingLogprobs]:
        """Both kinds of logits are [chunks, vocab]."""
        by_mode: defaultdict[LogprobsMode, dict[int, SamplingParams]] = defaultdict(dict)  # and then by row
        for row, chunk in enumerate(chunks):
            params = self._states[chunk.id].params
            if params.logprobs is not None:
                by_mode[params.logprobs_mode][row] = params
        parts = []
        for mode, all_wanted in by_mode.items():
            for piece in even_slices(len(all_wanted), LOGPROBS_AT_ONCE):
                wanted, options = list(all_wanted)[piece], list(all_wanted.values())[piece]
                rows = to_device(torch.tensor(wanted), self._device)
                tokens = token_ids[rows]
                logits = raw[rows] if mode.startswith("raw") else as_sampled(processed[rows], tokens, options)
                num_top = [each.logprobs or 0 for each in options]
                parts.append(PendingLogprobs(logits, tokens, [chunks[row].id for row in wanted], num_top, mode))
        return parts

    def _prompt_logprobs(self, chunk: Chunk, hidden: Tensor) -> list[PendingLogprobs]:
        """`hidden` starts at the chunk's first token."""
        state = self._states[chunk.id]
        next_tokens = state.token_ids[chunk.start + 1 :][: chunk.num_prompt_logprobs]
        num_top = state.params.prompt_logprobs or 0
        parts = []
        for start in range(0, len(next_tokens), PROMPT_LOGPROBS_AT_ONCE):
            targets = to_device(torch.tensor(next_tokens[start : start + PROMPT_LOGPROBS_AT_ONCE]), self._device)
            logits = self._model.logits(hidden[start : start + len(targets)])
            count, mode = len(targets), state.params.logprobs_mode
            parts.append(PendingLogprobs(logits, targets, [chunk.id] * count, [num_top] * count, mode))
        return parts


def _masks_by_row(masks: TokenMasks, sampled_ids: list[int]) -> list[bytes]:
    """Each sampled row's token bitmask, or b"" if it has none. A sequence's rows are consecutive."""
    by_row = [b""] * len(sampled_ids)
    if masks.sequence_ids:
        size = len(masks.masks) // len(masks.sequence_ids)
        next_row = {sequence_id: row for row, sequence_id in reversed(list(enumerate(sampled_ids)))}
        for index, sequence_id in enumerate(masks.sequence_ids):
            by_row[next_row[sequence_id]] = masks.masks[index * size : (index + 1) * size]
            next_row[sequence_id] += 1
    return by_row
