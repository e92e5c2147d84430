"""Turns sequences and free blocks into step plans. The same scheduler serves prefill, decode and colocated engines.

Scheduling is asynchronous: the next step is planned while the last one runs. So a sequence may be decoded from a token
that the scheduler has not seen yet, and a finished sequence keeps its blocks until no launched step uses them.
"""

import logging
from collections.abc import Mapping
from itertools import filterfalse
from math import isnan

from msgspec.structs import replace

from disagg.cache.manager import CacheManager
from disagg.cache.transfers import Transfers
from disagg.images import TowerShape
from disagg.protocol import (
    NON_FINITE_LOGITS,
    AddRequest,
    EngineCounters,
    FirstToken,
    Pixels,
    PromptProgress,
    TokenOutput,
)
from disagg.scheduler.chunking import SATURATING_TOKENS, ChunkPolicy
from disagg.scheduler.cost_model import StepLoad
from disagg.scheduler.handoff import Handoff, HandoffManager
from disagg.scheduler.images import ImageScheduler
from disagg.scheduler.mask_jobs import ConstraintManager
from disagg.scheduler.outbox import Outbox
from disagg.scheduler.plan import (
    NO_TOKEN,
    Chunk,
    ImagePlan,
    NewSequence,
    SharedPrefix,
    StepPlan,
    StepResult,
    TokenMasks,
)
from disagg.scheduler.queues import QUEUE_ORDER, SequenceQueues
from disagg.scheduler.sequence import Sequence, SequenceStatus
from disagg.scheduler.shared_prefixes import SharedPrefixFinder
from disagg.scheduler.speculation import DraftPolicy, reserve_drafts
from disagg.settings import EngineSettings
from kv_transfer.messages import TransferFailed

log = logging.getLogger(__name__)
COMPILED_AHEAD = 16  # grammars are compiled for this many more waiting sequences than there are free batch slots
MAX_SOON_ADMITTED = 256  # further slots may stay free for long, as the KV cache fills first


class Scheduler:
    def __init__(
        self,
        settings: EngineSettings,
        cache: CacheManager,
        constraints: ConstraintManager,
        tower: TowerShape | None = None,
    ) -> None:
        self.settings = settings
        self._is_pipelined = settings.pp > 1
        self.cache = cache
        self.constraints = constraints
        self.chunking = ChunkPolicy(settings)
        self.drafts = DraftPolicy(settings, self.chunking.cost_model)
        self.counters = EngineCounters()
        self.outbox = Outbox()
        self.transfers = Transfers(settings.engine_ranks, self.outbox.to_connectors.append)
        cache.tiers.device.transfers = self.transfers
        self.handoffs = HandoffManager(
            cache, self.transfers, self.outbox, self.counters, self._start_decoding, self.abort
        )
        self.shared_prefixes = SharedPrefixFinder(cache.groups)
        self.queues = SequenceQueues(
            settings.max_num_seqs,
            settings.max_loras,
            cache,
            self.transfers,
            self.handoffs,
            constraints,
            self.outbox,
            self.counters,
            self.chunking.cost_model,
            self.shared_prefixes,
        )
        self.images = tower and ImageScheduler(tower, settings, self.chunking, self.outbox, self.counters)
        self.fetches = self.queues.fetches
        self.exports = self.queues.exports
        self.sequences = self.queues.sequences
        self.waiting = self.queues.waiting
        self.running = self.queues.running
        self._num_steps_in_flight = 0
        self._new_sequences: list[NewSequence] = []  # for the next plan

    def add_request(self, request: AddRequest, owner: str = "", link: str = "") -> None:
        """Queues a request. Outputs go to the connection `owner`. For a hand-off, `link` leads to the other engine."""
        sequence = Sequence(request, owner, self.settings.block_size, self._is_pipelined)
        needed = request.num_prompt_tokens + request.params.max_tokens - 1  # the last token gets no KV
        if sequence.is_prefill_only:
            needed = sequence.num_submitted_tokens
        held = min(self.cache.capacity, self.settings.max_model_len)
        if needed > held:
            # It could never be admitted. The router treats this like a failed transfer, and tries other engines.
            reason = f"it needs KV for {needed} tokens, and the pool holds {held} for one sequence"
            self.outbox.send(sequence.owner, TransferFailed(request.id, reason))
            return
        if sequence.images and not self.images:
            self.outbox.send(
                sequence.owner, TransferFailed(request.id, "it has images, and the engine no vision tower")
            )
            return
        self.queues.add(sequence, request.is_retry)
        if sequence.params.has_constraints:
            sequence.constraint = self.constraints.add(request, sequence.token_ids)
            if len(self.waiting) <= self._num_soon_admitted:
                self.constraints.compile(sequence.constraint)
        if request.send_to or request.receive_from:
            self.handoffs.open[sequence.id] = Handoff(sequence, link)
        if request.fetch_from:
            self.fetches.add(sequence, request)
        elif self.images and sequence.images and not request.receive_from:  # the router decodes while it is queued
            hit = self.cache.find_prefix(sequence.block_hashes, sequence.max_reusable_tokens, include_tier=True)
            self.images.ask_for_pixels(sequence, hit.num_tokens)

    def on_pixels(self, pixels: Pixels) -> None:
        if self.images and (sequence := self.sequences.get(pixels.id)):
            self.images.on_pixels(sequence, pixels)

    def abort(self, sequence_id: int) -> None:
        """Ends a sequence and its hand-off at any stage, if the engine still has either."""
        self.handoffs.cancel(sequence_id)
        sequence = self.sequences.get(sequence_id)
        if sequence and sequence.status is not SequenceStatus.FINISHED:
            self.queues.forecast.record(0, is_stop=sequence.is_streaming)  # this is how a stop string ends an answer
            self.queues.finish(sequence)

    def abort_all(self, owner: str) -> None:
        for sequence in (*self.sequences.values(), *(each.sequence for each in self.handoffs.open.values())):
            if sequence.owner == owner:
                self.abort(sequence.id)

    def clear_caches(self) -> None:
        """The prefix cache and the encoder cache. The engine must be idle."""
        self.cache.clear()
        if self.images:
            self.images.clear()

    def advance(self, now: float) -> None:
        """Moves transfers on. Unlike `schedule`, it may be called while a step is being launched."""
        self.queues.now = now
        self.cache.tiers.advance(now)
        self.queues.admit_receivers()
        if self.fetches.open:
            self.fetches.advance(now)
        if self.exports.open:
            self.exports.advance(now, self._num_steps_in_flight)

    def schedule(self) -> StepPlan | None:
        """Plans a step: a token for each decoding sequence, and then prefill chunks up to the step's budget."""
        self._advance_constraints()
        if not self.queues.grow_running(has_steps_in_flight=self._num_steps_in_flight > 0):
            return None
        decoding = [sequence for sequence in self.running if sequence.num_schedulable_tokens == 1]
        del decoding[self.settings.max_num_batched_tokens :]
        has_streams = any(sequence.is_streaming for sequence in decoding)
        chunks = [self._schedule_chunk(sequence, 1) for sequence in decoding]
        shared = self.shared_prefixes.find(decoding)
        self.queues.admit_receivers()
        images = self._schedule_prompts(chunks, shared, has_streams)
        if not (chunks or images):
            return None

        may_draft = self.settings.speculate and len(chunks) == len(decoding) and not images
        num_drafts = self._schedule_drafts(decoding, chunks, shared) if may_draft else 0
        chunks.sort(key=lambda chunk: chunk.num_tokens > 1)
        needs_masks = any(chunk.sample and self.sequences[chunk.id].constraint for chunk in chunks)
        new, removed_ids = tuple(self._new_sequences), tuple(self.queues.removed_ids)
        plan = StepPlan(tuple(chunks), new, removed_ids, needs_masks, num_drafts, images=images, shared_prefixes=shared)
        self._new_sequences.clear()
        self.queues.removed_ids.clear()
        self._num_steps_in_flight += 1
        return plan

    def token_masks(self, plan: StepPlan, drafts: Mapping[int, list[int]] | None = None) -> TokenMasks:
        """The masks for a plan. Call it after `update` for every earlier step, and before the next `schedule`.

        `drafts` are the plan's draft tokens, by sequence id. A draft that gets no mask is rejected.
        """
        sampling = [self.sequences[chunk.id] for chunk in plan.chunks if chunk.sample]
        constraints = {
            sequence: sequence.constraint
            for sequence in sampling
            if sequence.constraint and sequence.status is SequenceStatus.RUNNING
        }
        has_state = self.cache.groups.has_state
        to_mask = {each: drafts[seq.id] if drafts and each.may_draft else [] for seq, each in constraints.items()}
        self.constraints.compute_masks(to_mask, has_state)
        masked_ids, masks = [], []
        skipped_ids = []
        for sequence, constraint in constraints.items():
            if constraint.error:
                self._fail(sequence, constraint.error.failure, str(constraint.error))
            elif not constraint.is_current:  # the mask is late, so a later step recomputes the last token
                sequence.num_pending_tokens -= 1
                sequence.num_computed_tokens -= 1
                sequence.must_restart = has_state  # recurrent state cannot go back a token
                skipped_ids.append(sequence.id)
            else:
                own_masks = constraint.masks[: 1 + len(to_mask[constraint])]
                masked_ids += [sequence.id] * len(own_masks)
                masks += own_masks
        return TokenMasks(tuple(masked_ids), b"".join(masks), tuple(skipped_ids))

    def update(self, plan: StepPlan, result: StepResult) -> None:
        """Applies a finished step's result. Steps finish in the order in which they were planned."""
        if plan.chunks or plan.images:  # otherwise it is a data-parallel dummy batch, which `schedule` did not count
            self._num_steps_in_flight -= 1
            self.exports.on_step_finished()
        for chunk in plan.chunks:
            sequence = self.sequences[chunk.id]
            sequence.num_steps_in_flight -= 1
            sequence.num_pending_drafts -= plan.num_drafts
            if sequence.status is SequenceStatus.FINISHED:
                self.queues.free_if_unused(sequence)
                continue
            self.cache.on_computed(sequence.blocks, chunk.end)
            if sequence.prompt_logprobs is not None:
                sequence.prompt_logprobs += result.prompt_logprobs.get(chunk.id, ())
            if chunk.id in result.token_ids:
                sequence.num_pending_tokens -= 1
                self._output_tokens(sequence, result, plan.num_drafts)
            elif sequence.must_restart:
                self.queues.preempt(sequence, "its grammar's mask was late")

    @property
    def _num_soon_admitted(self) -> int:
        return min(self.settings.max_num_seqs - len(self.running), MAX_SOON_ADMITTED) + COMPILED_AHEAD

    def _advance_constraints(self) -> None:
        """Collects the mask threads' results. Constraints then do not change until the step has been planned."""
        constraints = self.constraints
        constraints.collect()
        if constraints.num_uncompiled:  # compile only for sequences near admission, as each grammar takes memory
            for sequence in (*self.running, *self.waiting[: self._num_soon_admitted]):
                if sequence.constraint:
                    constraints.compile(sequence.constraint)
        running = [(each.constraint, each.num_pending_tokens > 0) for each in self.running if each.constraint]
        if self.waiting:
            constraints.limit_slow((state for state, _ in running), max(self.settings.max_num_seqs // 4, 1))
        constraints.plan_step(running)

    def _schedule_drafts(self, decoding: list[Sequence], chunks: list[Chunk], shared: tuple[SharedPrefix, ...]) -> int:
        """Chooses the number of drafts for a step that only decodes, and adds their blocks to its chunks."""
        if any(each.is_prefill_only for each in decoding) or not all(chunk.start for chunk in chunks):
            return 0  # at position 0, there is no hidden or recurrent state to draft from
        if not (num_drafts := self.drafts.choose(StepLoad.of(chunks, shared))):
            return 0
        num_drafts = reserve_drafts(decoding, num_drafts, self.cache, self.settings.max_model_len)
        for index, (sequence, chunk) in enumerate(zip(decoding, chunks, strict=True)):
            sequence.num_pending_drafts += num_drafts
            if blocks := sequence.take_new_blocks():
                if chunk.new_blocks:
                    blocks = tuple(map(bytes.__add__, chunk.new_blocks, blocks))
                chunks[index] = replace(chunk, new_blocks=blocks)
        self.counters.draft_tokens += num_drafts * len(chunks)
        return num_drafts

    def _schedule_prompts(
        self, chunks: list[Chunk], shared: tuple[SharedPrefix, ...], has_streams: bool
    ) -> ImagePlan | None:
        prompts = [sequence for sequence in self.running if sequence.num_schedulable_tokens > 1]
        if len(self.running) < self.settings.max_num_seqs:
            prompts += filterfalse(self.handoffs.is_receiving, self.queues.with_adapter_slots())
        if self.cache.groups.has_state:  # wait for the grammar, as a late mask would recompute the whole prompt
            prompts = [sequence for sequence in prompts if not sequence.constraint or sequence.constraint.is_ready]
        if not prompts:
            return None
        oldest = min(prompts, key=QUEUE_ORDER)
        self.chunking.set_target(oldest)
        load = StepLoad.of(chunks, shared)
        num_decodes = load.tokens
        may_admit = True
        for sequence in self.chunking.order(prompts, oldest):
            if load.tokens - num_decodes >= SATURATING_TOKENS:
                break
            is_queued = sequence.status is not SequenceStatus.RUNNING
            if is_queued and not may_admit and sequence is not self.waiting[0]:
                continue
            hit = self.queues.find_prefix(sequence) if is_queued else None
            if hit and (self.fetches.must_wait(sequence, hit) or self.queues.loads.must_wait(sequence, hit)):
                continue
            if hit and self.queues.return_if_evicted(sequence, hit):
                continue
            start = hit.num_tokens if hit else sequence.num_computed_tokens
            images = self.images if sequence.images else None
            if images and images.must_wait(sequence, start, is_urgent=not is_queued or sequence is self.waiting[0]):
                continue
            num_remaining = len(sequence.token_ids) - start
            is_timed = has_streams or sequence.keeps_itl_target
            num_tokens = self.chunking.chunk_size(load, start, num_remaining, is_timed)
            num_tokens = min(num_tokens, self.cache.groups.max_chunk_tokens)
            if not num_tokens:
                break
            if hit and not self.queues.admit(sequence, hit):
                may_admit = False  # the later prompts are longer, so only the queue's head is still tried
                continue
            if images:
                load, num_tokens = images.fit_chunk(sequence, load, num_tokens, is_timed)
                if not num_tokens:
                    continue
            chunks.append(self._schedule_chunk(sequence, num_tokens))
            if num_tokens < num_remaining:
                self.outbox.send(sequence.owner, PromptProgress(sequence.id, start + num_tokens))
            load = load.with_prompt(start, num_tokens)
            if sequence is not oldest:
                oldest.num_overtaking_tokens += num_tokens
        return self.images.take_plan(load) if self.images else None

    def _schedule_chunk(self, sequence: Sequence, num_tokens: int) -> Chunk:
        start = sequence.num_computed_tokens
        end = start + num_tokens
        sample = end == len(sequence.token_ids) + sequence.num_pending_tokens
        max_lead = sequence.num_pending_drafts
        if end + max_lead > sequence.blocks.capacity:  # its KV would be written into another sequence's blocks
            raise RuntimeError(f"request {sequence.request_id} has no KV block for token {end - 1}")

        if not sequence.capacity_in_runner:
            token_ids = sequence.token_ids.tobytes()
            new = NewSequence(
                sequence.id, token_ids, sequence.num_prompt_tokens, sequence.params, sequence.images, sequence.adapter
            )
            self._new_sequences.append(new)
        new_blocks = sequence.take_new_blocks()

        num_prompt_logprobs = 0
        if sequence.prompt_logprobs is not None:
            num_prompt_logprobs = num_tokens - 1 if sample else num_tokens  # no prompt token follows the last

        recomputed = max(0, min(end, sequence.most_computed_tokens) - start)
        self.counters.tokens_recomputed += recomputed
        self.counters.prompt_tokens_computed += max(0, min(end, sequence.num_submitted_tokens) - start - recomputed)

        sequence.num_computed_tokens = end
        sequence.most_computed_tokens = max(sequence.most_computed_tokens, end)
        sequence.num_pending_tokens += sample
        sequence.num_steps_in_flight += 1
        self.cache.on_scheduled(sequence.blocks, sequence.num_computed_tokens)
        accepted_tokens, sequence.accepted_tokens = sequence.accepted_tokens, ()
        return Chunk(sequence.id, start, num_tokens, sample, new_blocks, num_prompt_logprobs, accepted_tokens, max_lead)

    def _output_tokens(self, sequence: Sequence, result: StepResult, num_drafts: int) -> None:
        all_logprobs = result.logprobs.get(sequence.id)
        finish_reason = None
        tokens = result.token_ids[sequence.id]
        if num_drafts:
            num_accepted = len(tokens) - 1
            sequence.num_computed_tokens += num_accepted
            self.counters.draft_tokens_accepted += num_accepted
            self.drafts.record(num_drafts, num_accepted)
        if self._is_pipelined:
            sequence.accepted_tokens = tuple(tokens)
        if NO_TOKEN in tokens or any(isnan(each.chosen) for each in sequence.prompt_logprobs or ()):
            self.counters.non_finite_logits += 1
            self.cache.forget(sequence.block_hashes, len(sequence.token_ids))  # its KV may be the cause
            self._fail(sequence, NON_FINITE_LOGITS, "its logits are NaN or infinite")
            return
        for index, token in enumerate(tokens):
            finish_reason = sequence.append_token(token)
            logprobs = all_logprobs[index] if all_logprobs else None
            output = TokenOutput(sequence.id, token, finish_reason, logprobs, sequence.prompt_logprobs)
            self.outbox.send(sequence.owner, output)
            sequence.prompt_logprobs = None
            if finish_reason:
                break
        self.cache.on_scheduled(sequence.blocks, sequence.num_computed_tokens)
        self.queues.forecast.record(len(tokens), is_stop=finish_reason == "stop")

        if finish_reason:
            self.queues.finish(sequence)
        elif sequence.is_prefill_only:
            self.queues.finish(sequence, keep_handoff=True)
            self.handoffs.on_first_token(FirstToken(sequence.id, tokens[0]))

    def _start_decoding(self, sequence: Sequence, first_token: int) -> None:
        """The sequence's hand-off is complete."""
        sequence.num_computed_tokens = sequence.num_submitted_tokens
        sequence.append_token(first_token)
        sequence.set_status(SequenceStatus.RUNNING)
        self.cache.on_scheduled(sequence.blocks, sequence.num_computed_tokens)
        self.cache.on_computed(sequence.blocks, sequence.num_computed_tokens)

    def _fail(self, sequence: Sequence, failure: str, cause: str) -> None:
        log.warning("request %s failed: %s", sequence.request_id, cause)
        self.outbox.send(sequence.owner, TokenOutput(sequence.id, 0, failure))
        self.queues.finish(sequence)
