"""Limits on which token a sequence may sample next: a grammar, allowed tokens and bad words. Each step gets bitmasks.

A mask depends on the token before it, so it is computed while the device runs the step's forward pass. That usually
takes tens of microseconds. Compiling a grammar, and any mask that would hold the step up, runs on other threads; such a
sequence skips its sample, and is scheduled again once its mask is there.
"""

import logging
import time
from array import array
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, lru_cache
from math import ceil, inf
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from disagg.grammar import load_grammar_tokenizer
from disagg.protocol import SamplingParams
from topology.errors import Refused

log = logging.getLogger(__name__)

STEP_BUDGET_SECONDS = 0.01  # for all of a step's masks
QUICK_MASK_SECONDS = 5e-4  # a sequence whose masks take longer gets no drafts
CACHED_GRAMMARS = 128
LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error would put the answer's text in the log


class Bitmask:
    """A set of tokens: t is in it if bit t % 8 of byte t // 8 is set.

    It is filled in place, as making a new one for each token would cost more than the grammar's own work.
    """

    def __init__(self, vocab_size: int, grammar_vocab_size: int = 0) -> None:
        """llguidance writes words of 32 bits, for a vocabulary that may be larger than the model's."""
        self._buffer = bytearray(4 * ceil(max(vocab_size, grammar_vocab_size) / 32))
        self.bits = memoryview(self._buffer)[: ceil(vocab_size / 8)]
        self.array = np.frombuffer(self.bits, np.uint8)
        self._address = self.array.ctypes.data

    def __contains__(self, token: int) -> bool:
        return bool(self._buffer[token // 8] & 1 << token % 8)

    @property
    def is_empty(self) -> bool:
        return self._buffer.startswith(_zeros(len(self.bits)))

    def add(self, token: int) -> None:
        self._buffer[token // 8] |= 1 << token % 8

    def discard(self, token: int) -> None:
        self._buffer[token // 8] &= ~(1 << token % 8)

    def fill_from(self, matcher: LLMatcher) -> None:
        matcher.unsafe_compute_mask_ptr(self._address, len(self._buffer))


@cache
def _zeros(length: int) -> bytes:
    return bytes(length)


class TokenConstraint:
    """One sequence's."""

    def __init__(
        self, params: SamplingParams, token_ids: "array[int]", num_prompt_tokens: int, vocab_size: int
    ) -> None:
        """`token_ids` is the sequence's own array, which grows."""
        self._params = params
        self._token_ids = token_ids
        self._num_prompt_tokens = num_prompt_tokens
        self._num_tokens_seen = num_prompt_tokens
        self._vocab_size = vocab_size
        self._matcher: LLMatcher | None = None
        self._grammar_vocab_size = 0
        self._end_of_grammar = 0

        # A tokenizer may have tokens that the model lacks, and so can never write.
        bad_words = [word for word in params.bad_words if max(word) < vocab_size]
        self._always_allowed: np.ndarray | None = None
        if params.allowed_token_ids or bad_words:
            is_allowed = np.full(vocab_size, not params.allowed_token_ids)
            is_allowed[list(params.allowed_token_ids)] = True
            is_allowed[[word[0] for word in bad_words if len(word) == 1]] = False
            self._always_allowed = np.packbits(is_allowed, bitorder="little")
        self._bad_endings: dict[tuple[int, ...], list[int]] = {}  # by the tokens before them
        for word in bad_words:
            if len(word) > 1:
                self._bad_endings.setdefault(word[:-1], []).append(word[-1])
        self._bad_prefix_lengths = {len(prefix) for prefix in self._bad_endings}

        self._mask: Bitmask | None = None
        self.error: str | None = None  # once no token can follow
        self.seconds = 0.0  # that the last mask took
        self.job: Future[None] | None = None  # while it runs, nothing else may touch this object

    @property
    def is_busy(self) -> bool:
        return self.job is not None and not self.job.done()

    @property
    def is_current(self) -> bool:
        return bool(self.error or (self._mask and self._num_tokens_seen == len(self._token_ids)))

    @property
    def is_quick(self) -> bool:
        return self.seconds < QUICK_MASK_SECONDS

    def follow_grammar(self, matcher: LLMatcher, tokenizer: LLTokenizer) -> None:
        self._matcher = matcher
        self._grammar_vocab_size = tokenizer.vocab_size
        self._end_of_grammar = tokenizer.eos_token

    def compute_mask(self) -> None:
        started = time.perf_counter()
        new_tokens = self._token_ids[self._num_tokens_seen :].tolist()
        self._num_tokens_seen += len(new_tokens)
        self._mask = self._mask or Bitmask(self._vocab_size, self._grammar_vocab_size)
        self._fill_mask(self._mask, self._matcher, new_tokens, draft=[])
        if self._matcher and self._matcher.is_error():
            self.error = f"its grammar failed ({self._matcher.stop_reason()})"
        elif self._mask.is_empty:
            self.error = "no token is allowed"
        self.seconds = time.perf_counter() - started

    def draft_masks(self, draft: list[int]) -> list[memoryview]:
        """The current mask, and the one after each token of the draft, for as long as some token can follow.

        The next `compute_mask` overwrites the first.
        """
        assert self._mask
        matcher = self._matcher.deep_copy() if self._matcher and draft else None
        masks = [self._mask]
        for length, token in enumerate(draft, 1):
            if token not in masks[-1] or token in self._params.stop_tokens:
                break
            mask = Bitmask(self._vocab_size, self._grammar_vocab_size)
            self._fill_mask(mask, matcher, [token], draft[:length])
            if mask.is_empty or (matcher and matcher.is_error()):
                break
            masks.append(mask)
        return [mask.bits for mask in masks]

    def _fill_mask(self, mask: Bitmask, matcher: LLMatcher | None, new_tokens: list[int], draft: list[int]) -> None:
        if matcher:
            matcher.consume_tokens(new_tokens)
            mask.fill_from(matcher)
            if self._end_of_grammar in mask:
                mask.discard(self._end_of_grammar)
                for token in self._params.stop_tokens:
                    mask.add(token)
        else:
            mask.array.fill(0xFF)
        if self._always_allowed is not None:
            mask.array &= self._always_allowed
        for length in self._bad_prefix_lengths:
            start = max(self._num_prompt_tokens, self._num_tokens_seen - length)
            prefix = (*self._token_ids[start : self._num_tokens_seen], *draft)[-length:]
            for token in self._bad_endings.get(prefix, ()):
                mask.discard(token)


class ConstraintManager:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._tokenizer = None
        try:
            self._tokenizer = load_grammar_tokenizer(folder, vocab_size)
        except Refused as error:  # the router then refuses every grammar, for the same reason
            log.info("%s", error)
        self._compile = lru_cache(CACHED_GRAMMARS)(self._compile_grammar)
        # Two pools, so that a queue of slow masks keeps no new grammar waiting.
        self._compile_threads = ThreadPoolExecutor(2, "grammar")
        self._mask_threads = ThreadPoolExecutor(2, "mask")
        self.on_job_done: Callable[[], object] = lambda: None  # called on those threads

    def add(self, params: SamplingParams, token_ids: "array[int]", num_prompt_tokens: int) -> TokenConstraint:
        constraint = TokenConstraint(params, token_ids, num_prompt_tokens, self._vocab_size)
        if params.grammar is not None:
            grammar = params.grammar
            self._start_job(constraint, self._compile_threads, lambda: self._start_grammar(constraint, grammar))
        return constraint

    def compute_masks(self, constraints: list[TokenConstraint], may_defer: bool = True) -> None:
        """Within the step's budget, the quickest first. Those that it does not reach are busy afterwards.

        A recurrent state cannot go back a token, so such a model's step waits for all of its masks.
        """
        deadline = time.perf_counter() + STEP_BUDGET_SECONDS if may_defer else inf
        # A short prompt's step is launched before its grammar is compiled, and the device has yet to run it.
        jobs = [constraint.job for constraint in constraints if constraint.job and constraint.is_busy]
        wait(jobs, STEP_BUDGET_SECONDS / 2)
        for constraint in sorted(constraints, key=lambda constraint: constraint.seconds):
            if constraint.is_busy or constraint.is_current:
                continue
            if time.perf_counter() + constraint.seconds < deadline:
                constraint.compute_mask()
            else:
                self._start_job(constraint, self._mask_threads, constraint.compute_mask)

    def close(self) -> None:
        for threads in (self._compile_threads, self._mask_threads):
            threads.shutdown(cancel_futures=True)

    def _start_job(self, constraint: TokenConstraint, threads: ThreadPoolExecutor, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:  # it must end the sequence, and not leave it waiting
                constraint.error = f"{type(error).__name__}: {error}"

        constraint.job = threads.submit(run)
        constraint.job.add_done_callback(lambda _: self.on_job_done())

    def _start_grammar(self, constraint: TokenConstraint, grammar: str) -> None:
        assert self._tokenizer, "this model has no tokenizer for grammars"
        constraint.follow_grammar(self._compile(grammar).deep_copy(), self._tokenizer)
        constraint.compute_mask()  # a resumed stream replays its answer here
        constraint.seconds = 0

    def _compile_grammar(self, grammar: str) -> LLMatcher:
        assert self._tokenizer
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # builds the lexer's first states, which every copy then has
        return matcher
