"""Tokens to text as they come, holding back unfinished characters and whatever may become a stop string."""

from collections.abc import Callable, Sequence

UNFINISHED = "\ufffd"
CONTEXT_TOKENS = 4
MOST_HELD_TOKENS = 64  # bytes that never become a character must not be held, and decoded again, for ever


class Detokenizer:
    """A token's text depends on the one before, so it decodes a short window and takes what is new."""

    def __init__(self, decode: Callable[[list[int]], str], before: Sequence[int] = ()) -> None:
        self._decode = decode
        self._context = list(before[-CONTEXT_TOKENS:])
        if decode(self._context).endswith(UNFINISHED):
            self._context = []
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        text = self._new_text()
        if (not text or text.endswith(UNFINISHED)) and len(self._held) < MOST_HELD_TOKENS:
            return ""
        self._context, self._held = self._held, []
        return text

    def rest(self) -> str:
        return self._new_text() if self._held else ""

    def _new_text(self) -> str:
        return self._decode(self._context + self._held)[len(self._decode(self._context)) :]


class StopStrings:
    def __init__(self, stops: list[str], keep_stop: bool) -> None:
        self._stops, self._keep_stop = stops, keep_stop
        self._held = ""

    def push(self, text: str, armed: bool, last: bool) -> tuple[str, bool]:
        """The text that is safe to show, and whether a stop string ended it."""
        fresh, text = len(self._held), self._held + text
        found = [(at + len(s), at) for s in self._stops if (at := text.find(s, max(0, fresh - len(s) + 1))) >= 0]
        if found and armed:
            end, start = min(found)
            return text[: end if self._keep_stop else start], True
        starts = (n for stop in self._stops for n in range(1, min(len(stop), len(text) + 1)) if text.endswith(stop[:n]))
        safe = len(text) - (0 if last else max(starts, default=0))
        self._held = text[safe:]
        return text[:safe], False
