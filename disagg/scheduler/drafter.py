"""Proposes draft tokens for speculative decoding, by n-gram lookup."""

from array import array

from disagg.prompt import TOKEN_BYTES

MAX_DRAFT_TOKENS = 8
MIN_CHANCE = 0.3  # a draft ends where the probability of acceptance falls below this
NGRAM_TOKENS = 3
HIT_RATE_DECAY = 0.9  # the hit rate is a moving average, which decays by this factor with each token


class NgramDrafter:
    """Finds an earlier occurrence of the sequence's last tokens, and proposes what followed them there.

    It predicts every token, whether or not that is drafted, so it knows its hit rate at no cost to the GPU.
    """

    def __init__(self, token_ids: "array[int]") -> None:
        self._token_ids = token_ids  # the sequence's own array, which grows
        self._seen = bytearray(token_ids)
        self._next: int | None = None  # the position of the token that is predicted to come next
        self._num_hits = 0.0
        self._num_guesses = 0.0

    def propose(self) -> list[tuple[int, float]]:
        """The next tokens, each with the probability that it and all before it are accepted."""
        self._catch_up()
        if self._next is None:
            return []
        chance = self._num_hits / (self._num_guesses + 0.5)
        period = len(self._token_ids) - self._next  # the draft wraps around, as repeating text tends to keep repeating
        draft: list[tuple[int, float]] = []
        while len(draft) < MAX_DRAFT_TOKENS and chance ** (len(draft) + 1) >= MIN_CHANCE:
            draft.append((self._token_ids[self._next + len(draft) % period], chance ** (len(draft) + 1)))
        return draft

    def _catch_up(self) -> None:
        new_tokens = self._token_ids[len(self._seen) // TOKEN_BYTES :]
        self._seen += new_tokens
        for token in new_tokens:
            if self._next is not None:
                is_hit = self._token_ids[self._next] == token
                self._num_hits = HIT_RATE_DECAY * self._num_hits + is_hit
                self._num_guesses = HIT_RATE_DECAY * self._num_guesses + 1
                self._next = self._next + 1 if is_hit else None
        if self._next is None and new_tokens:
            self._next = self._search()

    def _search(self) -> int | None:
        """The position after the latest earlier occurrence of the last tokens."""
        ngram = self._seen[-NGRAM_TOKENS * TOKEN_BYTES :]
        found = self._seen.rfind(ngram, 0, len(self._seen) - TOKEN_BYTES)
        while found > 0 and found % TOKEN_BYTES:  # the bytes match, but not from the start of a token
            found = self._seen.rfind(ngram, 0, found + len(ngram) - 1)
        return None if found < 0 else (found + len(ngram)) // TOKEN_BYTES
