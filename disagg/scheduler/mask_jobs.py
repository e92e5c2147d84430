"""Computes grammar bitmasks on other threads, so that a slow grammar delays or fails only its own sequence.

A mask depends on the previous token. Fast masks, which take tens of microseconds, are computed during the step's
forward pass, and the step waits for them only until a deadline. A sequence whose masks are slow is not scheduled until
its mask is ready.

A job's thread owns the constraint until the job ends. The scheduler sees the result only in `collect`, so nothing that
it reads changes while it plans a step.
"""

import ctypes
import logging
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from queue import Empty, PriorityQueue, SimpleQueue

import psutil

from disagg.grammar import load_grammar_tokenizer
from disagg.protocol import GRAMMAR_TOO_COSTLY, NO_TOKEN_FITS, AddRequest
from disagg.scheduler.constraints import ConstraintFailed, TokenConstraint
from disagg.scheduler.grammar_pool import GrammarPool
from topology.errors import Refused

log = logging.getLogger(__name__)

STEP_BUDGET_SECONDS = 0.01  # for the predicted total time of the masks that are computed within one step
IN_STEP_SECONDS = 0.002  # a mask that is predicted to take longer is computed outside the step
DEADLINE_SECONDS = 0.02  # how long a step waits for masks that are slower than predicted
STATE_DEADLINE_SECONDS = 0.1  # the same with recurrent state, where a late mask preempts its sequence
MAX_STALLS_IN_STEP = 2
COMPILE_WAIT_SECONDS = 0.005
SLOW_MASK_SECONDS = 0.01
SLOW_COMPILE_SECONDS = 0.1
DRAFT_SECONDS = 5e-4  # a sequence whose masks take longer gets no drafts
MAX_GRAMMAR_BYTES = 1 << 30  # for all of an engine's sequences
TRIM_FROM_BYTES = 16 << 20
MAX_BYTES_PER_SECOND = 1 << 30  # faster than llguidance allocates, so any growth beyond it is another thread's
_PROCESS = psutil.Process()


class ConstraintState:
    """What the scheduler knows of one sequence's constraint. Only the scheduler's thread changes it."""

    def __init__(self, constraint: TokenConstraint, token_ids: "array[int]", num_prompt_tokens: int) -> None:
        self.constraint = constraint
        self.token_ids = token_ids
        self.compile_seconds: float | None = None  # the expected compile time; None once compiling has begun
        self.is_busy = False  # a job owns the constraint
        self.is_released = False
        self.is_deferred = False  # the step that is being planned must not decode this sequence
        self.masks: list[memoryview] = []  # for its next token, and after each token of a draft
        self.num_tokens_seen = num_prompt_tokens  # the sequence's length when its latest job began
        self.error: ConstraintFailed | None = None
        self.seconds = 0.0  # the CPU time of its last mask
        self.total_seconds = 0.0
        self.num_slow_masks = 0
        self.slow_until = 0  # its masks count as slow until the sequence has this many tokens

    @property
    def is_ready(self) -> bool:
        """Whether its grammar is compiled, and no job is running."""
        return not self.is_busy and self.compile_seconds is None

    @property
    def is_current(self) -> bool:
        return not self.is_busy and bool(self.error or (self.masks and self.num_tokens_seen == len(self.token_ids)))

    @property
    def num_bytes(self) -> int:
        return self.constraint.compiled.num_bytes if self.constraint.compiled else 0

    @property
    def may_draft(self) -> bool:
        return self.seconds < DRAFT_SECONDS and not self.was_slow

    @property
    def is_slow(self) -> bool:
        return self.seconds > SLOW_MASK_SECONDS

    @property
    def was_slow(self) -> bool:
        return self.num_tokens_seen < self.slow_until


@dataclass(slots=True)
class _Job:
    state: ConstraintState
    new_tokens: list[int]
    draft: list[int]
    # Filled in by its thread:
    outcome: list[memoryview] | ConstraintFailed | None = None
    seconds: float = 0.0
    num_bytes: int = 0


def _run(jobs: Iterable[_Job], on_done: Callable[[_Job], object]) -> None:
    """Runs jobs in order, and measures them. Only long jobs are worth the system calls for CPU time and memory.

    llguidance does not report a matcher's size, so a long job is charged for the growth of the process's memory.
    """
    cpu_seconds, resident_bytes = time.thread_time(), _resident_bytes()
    for job in jobs:
        started = time.perf_counter()
        try:
            if not (job.state.is_released or job.state.error):
                job.outcome = job.state.constraint.compute_masks(job.new_tokens, job.draft)
        except ConstraintFailed as error:
            job.outcome = error.with_traceback(None)  # a traceback would keep the matcher alive
        except Exception as error:  # this must fail only the sequence, and its message may quote the request
            job.outcome = ConstraintFailed(NO_TOKEN_FITS, f"its grammar raised {type(error).__name__}")
        job.seconds = time.perf_counter() - started
        if job.seconds < DRAFT_SECONDS:
            cpu_seconds += job.seconds
        else:
            cpu_now, resident_now = time.thread_time(), _resident_bytes()
            job.seconds = min(job.seconds, max(cpu_now - cpu_seconds, 0))
            job.num_bytes = min(max(resident_now - resident_bytes, 0), int(job.seconds * MAX_BYTES_PER_SECOND))
            cpu_seconds, resident_bytes = cpu_now, resident_now
        on_done(job)


class _Lane:
    """A thread pool that always starts the cheapest waiting job."""

    def __init__(self, num_threads: int, name: str) -> None:
        self.threads = ThreadPoolExecutor(num_threads, name)
        self._waiting: PriorityQueue[tuple[float, int, Callable[[], object]]] = PriorityQueue()
        self._arrivals = count()

    def submit(self, cost: float, work: Callable[[], object]) -> None:
        self._waiting.put((cost, next(self._arrivals), work))
        self.threads.submit(lambda: self._waiting.get()[2]())


class ConstraintManager:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        tokenizer = None
        try:
            tokenizer = load_grammar_tokenizer(folder, vocab_size)
        except Refused as error:  # the router then refuses every grammar, for the same reason
            log.info("%s", error)
        self._grammars = GrammarPool(tokenizer)
        self._states: set[ConstraintState] = set()  # the constraints that have a grammar
        self._results: SimpleQueue[_Job] = SimpleQueue()
        self._in_step = ThreadPoolExecutor(16, "step-mask")  # a late mask occupies its thread until it is done
        self._quick = _Lane(2, "mask")
        self._slow = _Lane(1, "slow-mask")
        self._resident_without_grammars = 0
        self._bytes_freed = 0
        self.num_uncompiled = 0
        self.on_job_done: Callable[[], object] = lambda: None  # called on the job's thread

    def add(self, request: AddRequest, token_ids: "array[int]") -> ConstraintState:
        """`token_ids` is the sequence's own array, which grows."""
        params = request.params
        grammar = None if params.grammar is None else self._grammars.take(params.grammar, request.prompt.cache_salt)
        constraint = TokenConstraint(params, self._vocab_size, grammar)
        state = ConstraintState(constraint, token_ids, request.num_prompt_tokens)
        if grammar:
            if not self._states:
                self._resident_without_grammars = _resident_bytes()
            self._states.add(state)
            state.compile_seconds = params.grammar_seconds if grammar.num_uses == 1 else 0
            self.num_uncompiled += 1
        return state

    def compile(self, state: ConstraintState) -> None:
        """Starts to compile the grammar, unless that has begun. Call it when the sequence is about to be admitted."""
        if (seconds := state.compile_seconds) is not None:
            state.compile_seconds = None
            self.num_uncompiled -= 1
            lane = self._slow if seconds > SLOW_COMPILE_SECONDS else self._quick
            self._submit(self._new_job(state, []), lane, seconds)

    def limit_slow(self, states: Iterable[ConstraintState], max_slow: int) -> None:
        """Fails the slowest sequence if too many are slow, as each holds a batch slot while it waits for masks."""
        slow = [state for state in states if state.num_slow_masks > 1 and state.is_slow and not state.error]
        if len(slow) > max_slow:
            self._end(max(slow, key=lambda state: state.seconds), "its grammar is slow, and others need its batch slot")

    def release(self, state: ConstraintState) -> None:
        state.is_released = True
        if not state.is_busy:
            self._free(state)

    def collect(self, timeout: float = 0) -> None:
        """Applies the results of finished jobs. Waits up to `timeout` for the first."""
        with suppress(Empty):
            while timeout or not self._results.empty():
                self._apply(self._results.get(timeout=timeout))
                timeout = 0

    def plan_step(self, decoding: Iterable[tuple[ConstraintState, bool]]) -> None:
        """Sets `is_deferred` on each constraint. Each is paired with whether its sequence has a token in flight."""
        budget = STEP_BUDGET_SECONDS
        for state, has_pending_token in sorted(decoding, key=lambda each: each[0].seconds):
            if state.error:  # schedule it, so that `Scheduler.token_masks` fails it
                state.is_deferred = False
            elif state.is_busy:
                state.is_deferred = True
            elif state.seconds <= min(budget, IN_STEP_SECONDS) and not state.was_slow:
                budget -= state.seconds
                state.is_deferred = False
            else:
                state.is_deferred = has_pending_token or not state.is_current
                if state.is_deferred and not has_pending_token:
                    lane = self._slow if state.is_slow else self._quick
                    self._submit(self._new_job(state, []), lane, state.total_seconds)

    def compute_masks(self, drafts: dict[ConstraintState, list[int]], has_state: bool) -> None:
        """Computes the masks for a launched step. A constraint whose mask is late is not `is_current` afterwards."""
        # A short prompt's step may be launched before its grammar is compiled, so wait briefly for that.
        for state in drafts:
            self.compile(state)
        self.collect()
        deadline = time.monotonic() + COMPILE_WAIT_SECONDS
        while any(state.is_busy for state in drafts) and (seconds := deadline - time.monotonic()) > 0:
            self.collect(seconds)

        jobs: list[_Job] = []
        plain: list[_Job] = []
        for state, draft in sorted(drafts.items(), key=lambda each: each[0].seconds):
            if state.is_busy or state.error or (state.is_current and not draft):
                continue
            job = self._new_job(state, draft)
            (plain if state.constraint.grammar is None else jobs).append(job)
        if plain:  # masks without a grammar are always fast
            _run(plain, self._apply)
        for _ in range(MAX_STALLS_IN_STEP):
            if jobs:
                jobs = self._run_in_step(jobs, STATE_DEADLINE_SECONDS if has_state else DEADLINE_SECONDS)
        for job in jobs:
            self._submit(job, self._quick, job.state.total_seconds)

    def close(self) -> None:
        for threads in (self._in_step, self._quick.threads, self._slow.threads):
            threads.shutdown(cancel_futures=True)

    def _run_in_step(self, jobs: list[_Job], seconds: float) -> list[_Job]:
        """Runs jobs on one thread for up to `seconds`. Returns those that a slow job kept from starting."""
        queue = deque(jobs)
        running = self._in_step.submit(_run, _take_all(queue.popleft), self._results.put)
        unstarted: list[_Job] = []
        if wait([running], seconds).not_done:
            running.add_done_callback(lambda _: self.on_job_done())
            unstarted = list(_take_all(queue.pop))[::-1]  # each job goes to exactly one of the two threads
        self.collect()
        stalled = {job.state.constraint.grammar for job in jobs[: len(jobs) - len(unstarted)] if job.state.is_busy}
        for job in unstarted:
            if job.state.constraint.grammar in stalled:  # the same grammar is likely to be as slow
                self._submit(job, self._slow, job.state.total_seconds)
        return [job for job in unstarted if job.state.constraint.grammar not in stalled]

    def _new_job(self, state: ConstraintState, draft: list[int]) -> _Job:
        state.is_busy = True
        new_tokens = state.token_ids[state.num_tokens_seen :].tolist()
        state.num_tokens_seen += len(new_tokens)
        return _Job(state, new_tokens, draft)

    def _submit(self, job: _Job, lane: _Lane, cost: float) -> None:
        def work() -> None:
            _run([job], self._results.put)
            self.on_job_done()

        lane.submit(cost, work)

    def _apply(self, job: _Job) -> None:
        state = job.state
        grammar = state.constraint.compiled
        state.is_busy = False
        state.total_seconds += job.seconds
        was_the_compile = grammar and not state.masks
        state.seconds = 0 if was_the_compile else job.seconds / (1 + len(job.draft))
        if state.is_slow:
            self._mark_slow(state)
        if isinstance(job.outcome, ConstraintFailed):
            state.error = state.error or job.outcome
        elif job.outcome:
            state.masks = job.outcome
        if grammar:
            grammar.num_bytes += job.num_bytes
        if state.is_released or state.error:
            self._free(state)
        elif job.num_bytes:
            self._enforce_memory_limit()

    def _mark_slow(self, state: ConstraintState) -> None:
        """Each slow mask doubles the tokens for which masks are computed outside the step, so stalls become rare."""
        state.num_slow_masks += 1
        state.slow_until = state.num_tokens_seen + (4 << min(state.num_slow_masks, 20))
        if state.num_slow_masks == 1:  # the request's other choices (n > 1) are likely to be slow next
            for other in self._states:
                if other.constraint.grammar == state.constraint.grammar:
                    other.slow_until = max(other.slow_until, other.num_tokens_seen + 4)

    def _enforce_memory_limit(self) -> None:
        """A grammar's size may include other threads' allocations, so the process's total growth is checked too."""
        live = [state for state in self._states if not state.error]
        charged = sum(state.num_bytes for state in live)
        if charged > MAX_GRAMMAR_BYTES and _resident_bytes() - self._resident_without_grammars > MAX_GRAMMAR_BYTES:
            largest = max(live, key=lambda state: state.num_bytes)
            self._end(largest, f"its grammar takes {largest.num_bytes >> 20} MiB, and the memory for grammars is full")

    def _end(self, state: ConstraintState, cause: str) -> None:
        state.error = ConstraintFailed(GRAMMAR_TOO_COSTLY, cause)
        if not state.is_busy:
            self._free(state)

    def _free(self, state: ConstraintState) -> None:
        self._states.discard(state)
        if state.compile_seconds is not None:
            state.compile_seconds = None
            self.num_uncompiled -= 1
        if state.constraint.compiled and not (state.error or state.num_slow_masks):
            self._bytes_freed += self._grammars.give_back(state.constraint.compiled)
        else:  # slow masks mean a large lexer, which is not worth caching
            self._bytes_freed += state.num_bytes
        state.constraint.close()  # this must drop the last reference, or the trim would come too early
        if self._bytes_freed >= TRIM_FROM_BYTES:
            self._bytes_freed = 0
            self._slow.submit(0, _return_freed_memory)


def _take_all(take: Callable[[], _Job]) -> Iterator[_Job]:
    with suppress(IndexError):
        while True:
            yield take()


def _resident_bytes() -> int:
    return int(_PROCESS.memory_info().rss)


def _return_freed_memory() -> None:
    """glibc would keep freed memory, and the next grammar could then grow into it without being measured."""
    ctypes.CDLL(None).malloc_trim(0)
