"""Incremental detokenization for streamed output."""

from collections.abc import Callable, Sequence

REPLACEMENT_CHARACTER = "\ufffd"  # what an incomplete UTF-8 sequence decodes to
PROMPT_CONTEXT_TOKENS = 4
MAX_PENDING_TOKENS = 64  # after this many, flush invalid UTF-8 rather than decode it again on every token


class IncrementalDetokenizer:
    """Turns tokens into text as they come, and holds back incomplete characters.

    A token's text depends on the tokens before it, so each step decodes a short window and takes what is new.

    tokenizers' DecodeStream (0.23) works the same way and saves 1.6 µs a token, but fails on invalid UTF-8, which a
    model can generate. With byte fallback, it raises "Invalid prefix" at a stray byte that follows a valid one. It
    holds invalid bytes without limit: 8,000 in a row cost 1.2 ms each, against 0.03 ms here. And it cannot flush.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        prompt: Sequence[int] = (),
        fixed_text: Callable[[int], str] | None = None,
    ) -> None:
        """`fixed_text` is a fast path: it returns a token's text if that needs no context, and otherwise ""."""
        self._fixed_text = fixed_text
        self._decode = decode
        self._context = list(prompt[-PROMPT_CONTEXT_TOKENS:])  # the latest tokens whose text has been emitted
        if decode(self._context).endswith(REPLACEMENT_CHARACTER):
            self._context = []
        self._pending: list[int] = []

    @property
    def is_mid_character(self) -> bool:
        return bool(self._pending)

    def push(self, token_id: int) -> str:
        """Returns the text that this token completes."""
        if self._fixed_text and not self._pending:
            text = self._fixed_text(token_id)
            if text:
                self._context = [token_id]
                return text

        self._pending.append(token_id)
        text = self._pending_text()
        incomplete = not text or text.endswith(REPLACEMENT_CHARACTER)
        if incomplete and len(self._pending) < MAX_PENDING_TOKENS:
            return ""
        self._context = self._pending
        self._pending = []
        return text

    def flush(self) -> str:
        """Returns the text that is still held back at the end of the stream."""
        return self._pending_text() if self._pending else ""

    def _pending_text(self) -> str:
        context_length = len(self._decode(self._context))
        return self._decode(self._context + self._pending)[context_length:]
