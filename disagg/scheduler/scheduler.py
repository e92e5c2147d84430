"""Turns sequences and free blocks into step plans. The same scheduler serves prefill, decode and both at once.

The queue is in the order of priority, then of arrival at the router. Others may pass its head, but never take the
blocks that the head needs. Hand-offs cannot deadlock: decode hears of one only when prefill has given it blocks, so a
reservation never waits for prefill's queue.

The next step is planned while the last one still runs. So a sequence may be decoded from a token that the scheduler
has not seen yet, and a finished sequence keeps its blocks until no launched step uses them.
"""

import logging
from bisect import insort
from operator import attrgetter

from disagg.cache.manager import CacheManager, PrefixHit
from disagg.protocol import AddRequest, EngineCounters, ReservationRevoked, Scheduled, TokenOutput
from disagg.scheduler.chunking import SATURATING_TOKENS, ChunkPolicy
from disagg.scheduler.constraints import ConstraintManager
from disagg.scheduler.cost_model import StepLoad
from disagg.scheduler.drafter import NgramDrafter
from disagg.scheduler.handoff import HandoffManager, HandoffState, Outbox
from disagg.scheduler.plan import Chunk, NewSequence, StepPlan, StepResult, TokenMasks
from disagg.scheduler.sequence import Sequence, SequenceStatus
from disagg.scheduler.speculation import choose_drafts, start_draft
from disagg.settings import EngineSettings
from kv_transfer.messages import TransferFailed

log = logging.getLogger(__name__)

QUEUE_ORDER = attrgetter("queue_order")


class Scheduler:
    def __init__(self, settings: EngineSettings, cache: CacheManager, constraints: ConstraintManager) -> None:
        self.settings = settings
        self._is_pipelined = settings.pp > 1
        self.cache = cache
        self.constraints = constraints
        self.chunking = ChunkPolicy(settings)
        self.counters = EngineCounters()
        self.outbox = Outbox()
        self.handoffs = HandoffManager(cache.groups, settings.engine_ranks, self.outbox, self.counters)

        self.sequences: dict[int, Sequence] = {}
        self.waiting: list[Sequence] = []  # WAITING or PREEMPTED
        self.running: list[Sequence] = []  # RECEIVING_KV or RUNNING, in the queue's order; at most max_num_seqs
        self._num_steps_in_flight = 0
        # For the next plan:
        self._new_sequences: list[NewSequence] = []
        self._removed_ids: list[int] = []

    def add_request(self, request: AddRequest) -> None:
        sequence = Sequence(request, self.settings.block_size, self._is_pipelined)
        needed = request.num_prompt_tokens + request.params.max_tokens - 1  # the last token gets no KV
        if sequence.sends_kv:
            needed = sequence.num_submitted_tokens
        held = min(self.cache.capacity, self.settings.max_model_len)
        if needed > held:
            # It would block the queue for ever. The router treats this as a failed transfer, and tries other engines.
            reason = f"it needs KV for {needed} tokens, and the pool holds {held} for one sequence"
            self.outbox.to_router.append(TransferFailed(request.id, reason))
            return
        self.sequences[sequence.id] = sequence
        if self.running or self.waiting:  # alone, it is compared with nobody
            find = self.cache.find_prefix_in_either_tier if self.cache.host else self.cache.find_prefix
            sequence.num_expected_cached_tokens = find(sequence.block_hashes, sequence.max_reusable_tokens).num_tokens
        insort(self.waiting, sequence, key=QUEUE_ORDER)
        if sequence.params.has_constraints:
            sequence.constraint = self.constraints.add(sequence.params, sequence.token_ids, sequence.num_prompt_tokens)
        if self.settings.speculate and not sequence.sends_kv:
            sequence.drafter = NgramDrafter(sequence.token_ids)
        if peer := request.send_to or request.receive_from:
            self.handoffs.add(sequence, peer)

    def abort(self, sequence_id: int) -> None:
        """Ends a sequence at any stage, any number of times."""
        sequence = self.sequences.get(sequence_id)
        if sequence and sequence.status is not SequenceStatus.FINISHED:
            self._finish(sequence)

    def advance_handoffs(self) -> None:
        """Acts on finished hand-offs, and reserves blocks for new ones. This may be called during a step."""
        for handoff in self.handoffs.take_finished():
            sequence = handoff.sequence
            if handoff.state is HandoffState.FAILED or sequence.status is SequenceStatus.SENDING_KV:
                self._finish(sequence)
            elif sequence.sends_kv:
                pass  # the KV left before the first token was sampled; `_output_tokens` will finish the sequence
            elif handoff.first_token is not None:
                sequence.num_computed_tokens = sequence.num_submitted_tokens
                sequence.append_token(handoff.first_token)
                sequence.set_status(SequenceStatus.RUNNING)
                self._cache_blocks(sequence)
                self.cache.on_computed(sequence.blocks, sequence.block_hashes, sequence.num_computed_tokens)
        self._admit_receivers()

    def needs_results(self) -> bool:
        """Whether the next step should wait for those in flight, as it has drafts to make or to follow."""
        if not self.settings.speculate:
            return False
        return any(sequence.draft for sequence in self.running) or bool(self._choose_drafts(self._decoding()))

    def schedule(self) -> StepPlan | None:
        """Plans a step: a token for each decoding sequence, then as much of the prompts as the step has room for."""
        if not self._grow_running():
            return None
        decoding = self._decoding()
        has_streams = any(sequence.is_streaming for sequence in decoding)
        drafts = {} if self._num_steps_in_flight else self._choose_drafts(decoding)
        chunks: list[Chunk] = []
        for sequence in decoding:
            guesses = (
                start_draft(sequence, drafts[sequence], self.cache, len(self.running)) if sequence in drafts else []
            )
            self.counters.draft_tokens += len(guesses)
            chunks += (self._schedule_chunk(sequence, 1), *guesses)
        self._admit_receivers()
        self._schedule_prompts(chunks, has_streams)
        if not chunks:
            return None

        chunks.sort(key=lambda chunk: chunk.num_tokens > 1)
        needs_masks = any(chunk.sample and self.sequences[chunk.id].constraint for chunk in chunks)
        plan = StepPlan(tuple(chunks), tuple(self._new_sequences), tuple(self._removed_ids), needs_masks)
        self._new_sequences.clear()
        self._removed_ids.clear()
        self._num_steps_in_flight += 1
        return plan

    def token_masks(self, plan: StepPlan) -> TokenMasks:
        """Call it once every earlier step has been through `update`, and before the next `schedule`."""
        sampling = [self.sequences[chunk.id] for chunk in plan.chunks if chunk.sample]
        constraints = {
            sequence: sequence.constraint
            for sequence in sampling
            if sequence.constraint and sequence.status is SequenceStatus.RUNNING
        }
        self.constraints.compute_masks(list(constraints.values()), may_defer=not self.cache.groups.has_state)
        masked_ids, masks = [], []
        skipped_ids = []
        for sequence, constraint in constraints.items():
            if constraint.is_busy or not constraint.is_current:  # a later step computes its last token again
                sequence.num_pending_tokens -= 1
                sequence.num_computed_tokens -= 1
                sequence.draft = []
                skipped_ids.append(sequence.id)
            elif constraint.error:
                log.warning("request %s cannot go on: %s", sequence.request_id, constraint.error)
                self.outbox.to_router.append(TokenOutput(sequence.id, 0, "error"))
                self._finish(sequence)
            else:
                own_masks = constraint.draft_masks(sequence.draft)
                sequence.num_valid_draft_tokens = len(own_masks) - 1
                masked_ids += [sequence.id] * len(own_masks)
                masks += own_masks
        return TokenMasks(tuple(masked_ids), b"".join(masks), tuple(skipped_ids))

    def update(self, plan: StepPlan, result: StepResult) -> None:
        """Takes in a finished step's result. Steps finish in the order in which they were planned."""
        if plan.chunks:  # or it was only padding, for other data-parallel ranks
            self._num_steps_in_flight -= 1
        for chunk in plan.chunks:
            if chunk.draft_token is not None:  # it is settled with the sequence's first chunk
                continue
            sequence = self.sequences[chunk.id]
            sequence.num_steps_in_flight -= 1
            if sequence.status is SequenceStatus.FINISHED:
                self._free_if_unused(sequence)
                continue
            self.cache.on_computed(sequence.blocks, sequence.block_hashes, chunk.end)
            if sequence.prompt_logprobs is not None:
                sequence.prompt_logprobs += result.prompt_logprobs.get(chunk.id, ())
            if chunk.id in result.token_ids:
                sequence.num_pending_tokens -= 1
                self._output_tokens(sequence, result)

    def _decoding(self) -> list[Sequence]:
        decoding = [sequence for sequence in self.running if sequence.num_schedulable_tokens == 1]
        return decoding[: self.settings.max_num_batched_tokens]

    def _choose_drafts(self, decoding: list[Sequence]) -> dict[Sequence, list[int]]:
        if not self.settings.speculate:
            return {}
        return choose_drafts(decoding, self.settings.max_num_batched_tokens, self.chunking.cost_model)

    def _schedule_prompts(self, chunks: list[Chunk], has_streams: bool) -> None:
        prompts = [sequence for sequence in self.running if sequence.num_schedulable_tokens > 1]
        if len(self.running) < self.settings.max_num_seqs:
            prompts += [sequence for sequence in self.waiting if not self.handoffs.is_receiving(sequence)]
        if self.cache.groups.has_state:  # a sample cannot be put off, so its grammar must be ready
            prompts = [sequence for sequence in prompts if not (sequence.constraint and sequence.constraint.is_busy)]
        if not prompts:
            return
        oldest = min(prompts, key=QUEUE_ORDER)
        load = StepLoad.of(chunks)
        num_decodes = load.tokens
        may_admit = True
        for sequence in self.chunking.order(prompts, oldest):
            if load.tokens - num_decodes >= SATURATING_TOKENS:
                break
            is_queued = sequence.status is not SequenceStatus.RUNNING
            if is_queued and not may_admit and sequence is not self.waiting[0]:
                continue
            hit = self._find_prefix(sequence) if is_queued else None
            if hit and self._is_loading(sequence, hit):
                continue
            start = hit.num_tokens if hit else sequence.num_computed_tokens
            num_tokens = self.chunking.chunk_size(load, start, len(sequence.token_ids) - start, has_streams)
            num_tokens = min(num_tokens, self.cache.groups.max_chunk_tokens)
            if not num_tokens:
                break
            if hit and not self._admit(sequence, hit):
                may_admit = False  # those after it are longer
                continue
            chunks.append(self._schedule_chunk(sequence, num_tokens))
            load = load.with_prompt(start, num_tokens)
            if sequence is not oldest:
                oldest.num_overtaking_tokens += num_tokens

    def _schedule_chunk(self, sequence: Sequence, num_tokens: int) -> Chunk:
        start = sequence.num_computed_tokens
        end = start + num_tokens
        sample = end == len(sequence.token_ids) + sequence.num_pending_tokens

        if not sequence.num_blocks_in_runner:
            token_ids = sequence.token_ids.tobytes()
            self._new_sequences.append(NewSequence(sequence.id, token_ids, sequence.num_prompt_tokens, sequence.params))
        new_blocks: tuple[bytes, ...] = ()
        num_blocks = sequence.blocks.capacity // self.settings.block_size
        if num_blocks > sequence.num_blocks_in_runner:
            new_blocks = sequence.blocks.to_bytes(first_block=sequence.num_blocks_in_runner)
            sequence.num_blocks_in_runner = num_blocks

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
        self._cache_blocks(sequence)
        accepted_tokens, sequence.accepted_tokens = sequence.accepted_tokens, ()
        return Chunk(sequence.id, start, num_tokens, sample, new_blocks, num_prompt_logprobs, None, accepted_tokens)

    def _output_tokens(self, sequence: Sequence, result: StepResult) -> None:
        all_logprobs = result.logprobs.get(sequence.id)
        finish_reason = None
        tokens = result.token_ids[sequence.id]
        if sequence.draft:
            tokens = sequence.verify_draft(tokens)
            self.counters.draft_tokens_accepted += len(tokens) - 1
        elif self._is_pipelined:
            sequence.accepted_tokens = tuple(tokens)
        for index, token in enumerate(tokens):
            finish_reason = sequence.append_token(token)
            logprobs = all_logprobs[index] if all_logprobs else None
            output = TokenOutput(sequence.id, token, finish_reason, logprobs, sequence.prompt_logprobs)
            self.outbox.to_router.append(output)
            sequence.prompt_logprobs = None
            if finish_reason:
                break
        self._cache_blocks(sequence)

        if finish_reason:
            self._finish(sequence)
        elif sequence.sends_kv and self.handoffs.is_open(sequence):
            self._leave_running(sequence)
            sequence.set_status(SequenceStatus.SENDING_KV)
        elif sequence.sends_kv:
            self._finish(sequence)

    def _admit_receivers(self) -> None:
        """Reserves blocks for hand-offs, in order. They take no part of a step, so they may pass prompts."""
        if not self.handoffs.any_open:
            return
        for sequence in list(filter(self.handoffs.is_receiving, self.waiting)):
            if not self._admit(sequence, self._find_prefix(sequence)):
                break

    def _find_prefix(self, sequence: Sequence) -> PrefixHit:
        is_receiving = self.handoffs.is_receiving(sequence)
        return self.cache.find_prefix(sequence.block_hashes, sequence.max_reusable_tokens, is_receiving)

    def _is_loading(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Whether a longer prefix is coming back from host memory. That starts when the sequence could be admitted."""
        host = self.cache.host
        if host and sequence.load_job is None:
            longer = self.cache.find_prefix_in_either_tier(sequence.block_hashes, sequence.max_reusable_tokens)
            if longer.num_tokens > hit.num_tokens and self._has_room(sequence, longer):
                sequence.load_job = self.cache.load(longer, sequence.block_hashes)
                sequence.num_tokens_on_device = hit.num_tokens
        return bool(host and sequence.load_job and host.is_running(sequence.load_job))

    def _has_room(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Whether it can have blocks for all its tokens, and leave each decoding sequence one more."""
        num_growing = sum(not other.sends_kv for other in self.running)
        is_passing = sequence is not self.waiting[0]  # it must then leave a place and blocks for the queue's head
        reserved_tokens = len(self.waiting[0].token_ids) if is_passing else 0
        if len(self.running) + is_passing >= self.settings.max_num_seqs:
            return False
        return self.cache.can_allocate(hit, len(sequence.token_ids), num_growing, reserved_tokens)

    def _admit(self, sequence: Sequence, hit: PrefixHit) -> bool:
        if not self._has_room(sequence, hit):
            return False
        is_receiving = self.handoffs.is_receiving(sequence)
        can_share = is_receiving and self.cache.prefix_caching
        if can_share and self.handoffs.should_wait_for_prefix(sequence, hit.num_tokens, self.waiting):
            return False

        sequence.allocation = self.cache.allocate(hit, len(sequence.token_ids))
        sequence.num_computed_tokens = hit.num_tokens
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=QUEUE_ORDER)
        if not is_receiving and sequence.status is SequenceStatus.WAITING:
            self.counters.prompt_tokens_cached += hit.num_tokens
            if sequence.load_job:
                self.counters.prompt_tokens_from_host += max(0, hit.num_tokens - sequence.num_tokens_on_device)
            self.outbox.to_router.append(Scheduled(sequence.id, hit.num_tokens))
        sequence.load_job = None
        sequence.set_status(SequenceStatus.RECEIVING_KV if is_receiving else SequenceStatus.RUNNING)
        if self.handoffs.is_open(sequence):
            self.handoffs.on_allocated(sequence)
        return True

    def _grow_running(self) -> bool:
        """Gives a block to each sequence that has filled its last.

        If blocks run out, it takes back reservations, and then preempts running sequences, the last in order first.
        Returns False if it must first wait for the steps in flight, which may be using a victim's blocks.
        """
        full = [
            sequence
            for sequence in self.running
            if sequence.num_computed_tokens == sequence.blocks.capacity and sequence.num_schedulable_tokens
        ]
        while not self.cache.can_append(len(full)):
            if self.cache.host and self.cache.host.is_copying:  # it holds blocks for a moment
                return False
            if reserved := next(filter(self.handoffs.awaits_first_token, reversed(self.running)), None):
                self._revoke(reserved)
                continue
            if self._num_steps_in_flight:
                return False
            victim = next(
                sequence
                for sequence in reversed(self.running)
                if sequence.num_schedulable_tokens and not sequence.sends_kv
            )
            self._preempt(victim)
            if victim in full:
                full.remove(victim)
        for sequence in full:
            self.cache.append_block(sequence.blocks)
        return True

    def _revoke(self, sequence: Sequence) -> None:
        """Frames may be on their way to its blocks, so the router must start the hand-off again under a new id."""
        log.info("request %s gives its reserved blocks to running sequences", sequence.request_id)
        self.counters.preemptions += 1
        self.outbox.to_router.append(ReservationRevoked(sequence.id))
        self._finish(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        num_lost = sequence.num_computed_tokens
        log.info("request %s is preempted after %d tokens: KV blocks ran out", sequence.request_id, num_lost)
        self.counters.preemptions += 1
        self._leave_running(sequence)
        self.cache.free(sequence.blocks, sequence.block_hashes)
        sequence.allocation = None
        sequence.most_computed_tokens = max(sequence.most_computed_tokens, num_lost)
        sequence.num_computed_tokens = 0
        sequence.accepted_tokens = ()
        if sequence.prompt_logprobs:
            sequence.prompt_logprobs.clear()
        sequence.set_status(SequenceStatus.PREEMPTED)
        insort(self.waiting, sequence, key=QUEUE_ORDER)

    def _finish(self, sequence: Sequence) -> None:
        if sequence.status in (SequenceStatus.WAITING, SequenceStatus.PREEMPTED):
            self.waiting.remove(sequence)
        elif sequence.status in (SequenceStatus.RECEIVING_KV, SequenceStatus.RUNNING):
            self._leave_running(sequence)
        sequence.set_status(SequenceStatus.FINISHED)
        self.handoffs.release(sequence)
        if sequence.constraint and sequence.constraint.job:
            sequence.constraint.job.cancel()
        self._free_if_unused(sequence)

    def _leave_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        if sequence.num_blocks_in_runner:
            self._removed_ids.append(sequence.id)
            sequence.num_blocks_in_runner = 0

    def _free_if_unused(self, sequence: Sequence) -> None:
        if sequence.num_steps_in_flight:
            return
        del self.sequences[sequence.id]
        if sequence.allocation:
            self.cache.free(sequence.allocation, sequence.block_hashes)

    def _cache_blocks(self, sequence: Sequence) -> None:
        self.cache.on_scheduled(sequence.blocks, sequence.block_hashes, sequence.num_computed_tokens)
