"""Turns sequences and a block pool into step plans. One scheduler serves every role, and it touches no tensor.

Sequences are admitted strictly in the router's order. The oldest hand-off is therefore first in line on both
sides, and reservations cannot deadlock. Blocks go back only when no launched step uses them.
"""

import logging
from collections import deque
from math import ceil

from disagg.engine.block_pool import BlockPool
from disagg.engine.sequence import Sequence
from disagg.engine.step import Chunk, Expect, Receive, Release, Send, StepPlan, StepResult, TransferCommand
from disagg.protocol import Received, Report, Reserved, Started, Submit, Token, Totals, Want
from disagg.settings import EngineSettings
from kv_transfer.messages import TransferFailed

log = logging.getLogger(__name__)
SATURATING_TOKENS = 4096  # more prompts in a step would compute no faster, and would all finish later


class Scheduler:
    """Its caller drains `reports` to the router and `commands` to the ranks, commands before any plan."""

    def __init__(self, settings: EngineSettings, total_blocks: int) -> None:
        self._settings, self._block_size = settings, settings.block_size
        self.pool = BlockPool(total_blocks)
        self.sequences: dict[int, Sequence] = {}
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first; those that wait for KV or their first token too
        self.steps_in_flight = 0
        self.totals = Totals()
        self.reports: list[Report] = []
        self.commands: list[TransferCommand] = []

    def submit(self, order: Submit) -> None:
        needed = len(order.tokens) // 4 if order.send_to else order.prompt_len + order.sampling.max_tokens
        if needed > (held := self.pool.total * self._block_size):  # it would block the queue for ever
            self.reports.append(TransferFailed(order.id, f"it needs KV for {needed} tokens, and the pool holds {held}"))
            return
        self.sequences[order.id] = sequence = Sequence(order, self._block_size)
        self.waiting.append(sequence)

    def want(self, order: Want) -> None:
        if sequence := self.sequences.get(order.id):
            sequence.wanted_from = order.start
            if sequence.blocks:
                self.commands.append(order)

    def resume(self, id: int, token: int) -> None:
        if sequence := self.sequences.get(id):
            sequence.append(token)
            if sequence.blocks and sequence.transferring:
                self.commands.append(Expect(id))

    def transferred(self, id: int, size: int) -> None:
        sequence = self.sequences.get(id)
        if sequence is None or sequence.ended:
            return
        sequence.transferring = False
        if sequence.send_to:
            self.totals.kv_bytes_sent += size
            if sequence.generated + sequence.prompt_len > sequence.submitted:
                self.end(id)
        else:
            self.totals.kv_tokens_received += sequence.submitted - sequence.computed
            self.totals.kv_bytes_received += size
            sequence.computed = sequence.submitted
            self._publish(sequence)
            self.reports.append(Received(id))

    def end(self, id: int) -> None:
        """At any stage, any number of times."""
        sequence = self.sequences.get(id)
        if sequence is None:
            return
        if not sequence.ended:
            sequence.ended = True
            if sequence.transferring and sequence.blocks:
                self.commands.append(Release(id))
            if sequence in (holder := self.running if sequence.blocks else self.waiting):
                holder.remove(sequence)
        if not sequence.steps_in_flight:
            self.pool.give_back(self.sequences.pop(id).blocks)

    def reserve(self) -> None:
        """Admits hand-offs at the head of the queue. It needs no step, so it may be called during one."""
        while self.waiting and self.waiting[0].receive_from and self._admit():
            pass

    def schedule(self) -> StepPlan | None:
        if not self._grow():
            return None
        budget = self._settings.max_num_batched_tokens
        work: list[tuple[Sequence, int]] = []
        for sequence in sorted(filter(_runnable, self.running), key=lambda sequence: sequence.uncomputed > 1):
            if count := min(sequence.uncomputed, budget):
                work.append((sequence, count))
                budget -= count
        prompt_tokens = sum(count for _, count in work if count > 1)
        self.reserve()
        while self.waiting and budget and prompt_tokens < SATURATING_TOKENS:
            sequence = self.waiting[0]
            # Rather than split a prompt, which would slow its attention, let it open the next step.
            if not self._admit(most_tokens=budget if prompt_tokens else None):
                break
            work.append((sequence, count := min(sequence.uncomputed, budget)))
            budget, prompt_tokens = budget - count, prompt_tokens + count
            self._publish(sequence, upto=sequence.computed + count)  # for twins later in this very step
            self.reserve()
        return self._plan(work) if work else None

    def finish(self, plan: StepPlan, result: StepResult) -> None:
        self.steps_in_flight -= bool(plan.chunks)
        tokens = iter(result.tokens)
        for chunk in plan.chunks:
            sequence = self.sequences[chunk.id]
            sequence.steps_in_flight -= 1
            token = next(tokens) if chunk.draw else None
            if sequence.prompt_logprobs is not None:
                sequence.prompt_logprobs += result.prompt_logprobs.get(chunk.id, ())
            if sequence.ended:
                self.end(chunk.id)
            elif token is not None:
                sequence.undelivered -= 1
                reason = sequence.append(token)
                logprobs, scored = result.logprobs.get(chunk.id), sequence.prompt_logprobs
                sequence.prompt_logprobs = None
                self.reports.append(Token(chunk.id, token, reason, logprobs, scored))
                self._publish(sequence)
                if reason or (sequence.send_to and not sequence.transferring):
                    self.end(chunk.id)
                elif sequence.send_to:
                    self.running.remove(sequence)  # it keeps its blocks until they are sent, but not its seat

    def _plan(self, work: list[tuple[Sequence, int]]) -> StepPlan:
        chunks: list[Chunk] = []
        draws = 0
        for sequence, count in sorted(work, key=lambda item: item[1] > 1):
            chunks.append(chunk := sequence.advance(count, draws))
            draws += chunk.draw is not None
            again = max(0, min(chunk.end, sequence.lost) - chunk.start)
            self.totals.tokens_recomputed += again
            self.totals.prompt_tokens_computed += max(0, min(chunk.end, sequence.submitted) - chunk.start - again)
            if count > 1:
                self._publish(sequence)
        self.steps_in_flight += 1
        return StepPlan(tuple(chunks))

    def _admit(self, most_tokens: int | None = None) -> bool:
        """Gives the head of the queue blocks for all its tokens, if that leaves each running sequence one more."""
        if len(self.running) >= self._settings.max_num_seqs:
            return False
        sequence = self.waiting[0]
        # A hand-off's first token may have come already, but its KV is not part of the transfer.
        length = sequence.submitted if sequence.receive_from else len(sequence.tokens)
        shared = self.pool.find(sequence.keys.between(0, min(length - 1, sequence.reusable)))
        cached, fresh = len(shared) * self._block_size, ceil(length / self._block_size) - len(shared)
        growing = sum(not other.send_to for other in self.running)
        if self.pool.cost(shared, fresh) + growing > self.pool.free or length - cached > (most_tokens or length):
            return False
        if sequence.receive_from and self._settings.prefix_caching and self._twin_is_arriving(sequence, len(shared)):
            return False
        sequence.blocks.extend(self.pool.take(shared, fresh))
        sequence.computed, sequence.published = cached, len(shared)
        self.running.append(self.waiting.popleft())
        self._announce(sequence)
        return True

    def _twin_is_arriving(self, sequence: Sequence, first_block: int) -> bool:
        """Whether an older hand-off brings most of what the whole queue lacks, so that waiting saves copies."""
        lacking = list(sequence.keys.between(first_block, sequence.submitted - 1))
        middle = first_block + len(lacking) // 2

        def is_twin(other: Sequence) -> bool:
            return lacking[middle - first_block] in other.keys.between(middle, (middle + 1) * self._block_size)

        arriving = (other for other in self.running if other.receive_from and other.transferring)
        return bool(lacking) and any(map(is_twin, arriving)) and all(map(is_twin, self.waiting))

    def _announce(self, sequence: Sequence) -> None:
        id, blocks, cached = sequence.id, sequence.blocks.tobytes(), sequence.computed
        if sequence.receive_from:
            self.commands.append(Receive(id, sequence.receive_from, blocks, (cached, sequence.submitted)))
            if len(sequence.tokens) > sequence.submitted:
                self.commands.append(Expect(id))
            self.reports.append(Reserved(id, cached))
        elif not sequence.lost:
            self.totals.prompt_tokens_cached += cached
            self.reports.append(Started(id, cached))
        if sequence.send_to:
            self.commands.append(Send(id, sequence.send_to, blocks, sequence.submitted))
            if sequence.wanted_from is not None:
                self.commands.append(Want(id, sequence.wanted_from))

    def _grow(self) -> bool:
        """Gives a block to each sequence that has filled its last, preempting the youngest if blocks run out."""
        size = self._block_size
        full = [each for each in self.running if each.computed == len(each.blocks) * size and _runnable(each)]
        while len(full) > self.pool.free:
            if self.steps_in_flight:
                return False
            victim = next(each for each in reversed(self.running) if _runnable(each) and not each.send_to)
            self._preempt(victim)
            if victim in full:
                full.remove(victim)
        for sequence in full:
            sequence.blocks.extend(self.pool.take([], 1))
        return True

    def _preempt(self, sequence: Sequence) -> None:
        log.info("request %s is preempted after %d tokens: KV blocks ran out", sequence.label, sequence.computed)
        self.pool.give_back(sequence.blocks)
        del sequence.blocks[:]
        sequence.lost, sequence.computed, sequence.receive_from = max(sequence.lost, sequence.computed), 0, None
        if sequence.prompt_logprobs:
            sequence.prompt_logprobs.clear()
        self.running.remove(sequence)
        self.waiting.appendleft(sequence)

    def _publish(self, sequence: Sequence, upto: int | None = None) -> None:
        if self._settings.prefix_caching:
            for key in sequence.keys.between(sequence.published, upto or sequence.computed):
                self.pool.publish(sequence.blocks[sequence.published], key)
                sequence.published += 1


def _runnable(sequence: Sequence) -> bool:
    return sequence.uncomputed > 0 and not (sequence.receive_from and sequence.transferring)
