"""Structured output: turns a grammar, allowed tokens and bad words into a bitmask over the next token."""

import time
from functools import cache
from math import ceil

import numpy as np
from llguidance import LLMatcher

from disagg.protocol import GRAMMAR_TOO_COSTLY, NO_TOKEN_FITS, SamplingParams
from disagg.scheduler.grammar_pool import CompiledGrammar

MAX_CONSUME_SECONDS = 0.05  # llguidance holds the GIL while it consumes a token, which stalls the whole engine


class ConstraintFailed(Exception):
    def __init__(self, failure: str, cause: str) -> None:
        super().__init__(cause)
        self.failure = failure  # one of the protocol's FAILURES


class Bitmask:
    """A set of tokens: t is in it if bit t % 8 of byte t // 8 is set.

    It is filled in place, as allocating one for each token would cost more than evaluating the grammar.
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
    """One sequence's constraint. `compute_masks` may run on another thread; do not call `close` meanwhile."""

    def __init__(self, params: SamplingParams, vocab_size: int, grammar: CompiledGrammar | None) -> None:
        self.grammar = params.grammar
        self._params = params
        self._last_tokens: list[int] = []  # enough to match a bad word
        self._vocab_size = vocab_size
        self.compiled = grammar
        self._matcher: LLMatcher | None = None
        self._was_slow_to_consume = False
        tokenizer = grammar.tokenizer if grammar else None
        self._grammar_vocab_size = tokenizer.vocab_size if tokenizer else 0
        self._end_of_grammar = tokenizer.eos_token if tokenizer else 0

        # The tokenizer may have ids beyond the model's vocabulary, which can never be sampled.
        bad_words = [word for word in params.bad_words if max(word) < vocab_size]
        self._always_allowed: np.ndarray | None = None
        if params.allowed_token_ids or bad_words:
            is_allowed = np.full(vocab_size, not params.allowed_token_ids)
            is_allowed[list(params.allowed_token_ids)] = True
            is_allowed[[word[0] for word in bad_words if len(word) == 1]] = False
            self._always_allowed = np.packbits(is_allowed, bitorder="little")
        self._bad_endings: dict[tuple[int, ...], list[int]] = {}  # bad words' last tokens, by their prefix
        for word in bad_words:
            if len(word) > 1:
                self._bad_endings.setdefault(word[:-1], []).append(word[-1])
        self._bad_prefix_lengths = {len(prefix) for prefix in self._bad_endings}

        self._mask = Bitmask(vocab_size, self._grammar_vocab_size)

    def compute_masks(self, new_tokens: list[int], draft: list[int]) -> list[memoryview]:
        """The mask for the next token, and one after each draft token for as long as the draft is allowed.

        The next call overwrites the first mask. Raises ConstraintFailed if no token can follow.
        """
        if self.compiled and not self._matcher:
            self._matcher = self.compiled.new_matcher()
        if self._bad_prefix_lengths:
            self._last_tokens = (self._last_tokens + new_tokens)[-max(self._bad_prefix_lengths) :]
        self._fill_mask(self._mask, self._matcher, new_tokens, draft=[])  # a resumed stream replays its answer here
        if self._matcher and self._matcher.is_error():
            raise ConstraintFailed(NO_TOKEN_FITS, f"its grammar failed ({self._matcher.stop_reason()})")
        if self._mask.is_empty:
            raise ConstraintFailed(NO_TOKEN_FITS, "no token is allowed")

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

    def close(self) -> None:
        self._matcher = self.compiled = None

    def _consume(self, matcher: LLMatcher, token: int) -> None:
        """One slow call may be the OS's fault. After it, calls are timed by the CPU clock, which costs more."""
        clock = time.thread_time if self._was_slow_to_consume else time.perf_counter
        started = clock()
        matcher.consume_token(token)
        if (seconds := clock() - started) > MAX_CONSUME_SECONDS:
            if self._was_slow_to_consume:
                raise ConstraintFailed(GRAMMAR_TOO_COSTLY, f"its grammar took {seconds:.2f} s to consume one token")
            self._was_slow_to_consume = True

    def _fill_mask(self, mask: Bitmask, matcher: LLMatcher | None, new_tokens: list[int], draft: list[int]) -> None:
        if matcher:
            for token in new_tokens:
                self._consume(matcher, token)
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
            prefix = (*self._last_tokens, *draft)[-length:]
            for token in self._bad_endings.get(prefix, ()):
                mask.discard(token)
