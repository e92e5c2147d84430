"""Stop string matching for streamed output."""


class StopStringMatcher:
    """Finds stop strings in a stream of text, and holds back text that may turn out to be the start of one."""

    def __init__(self, stop_strings: list[str], include_stop: bool) -> None:
        self._stop_strings = stop_strings
        self._include_stop = include_stop
        self._held = ""
        self.matched: str | None = None

    def push(self, new_text: str, may_stop: bool, is_last: bool) -> tuple[str, bool]:
        """Returns the text that is safe to send to the client, and whether a stop string matched."""
        if not self._stop_strings:
            return new_text, False
        text = self._held + new_text
        match = self._first_match(text) if may_stop else None
        if match:
            start, end = match
            self.matched = text[start:end]
            return text[: end if self._include_stop else start], True

        safe_length = len(text) if is_last else len(text) - self._partial_match_length(text)
        self._held = text[safe_length:]
        return text[:safe_length], False

    def _first_match(self, text: str) -> tuple[int, int] | None:
        """The start and end of the stop string that ends first, among those that end in the new text."""
        matches = []
        for stop in self._stop_strings:
            earliest_start = max(0, len(self._held) - len(stop) + 1)
            start = text.find(stop, earliest_start)
            if start >= 0:
                matches.append((start, start + len(stop)))
        return min(matches, key=lambda match: (match[1], match[0]), default=None)

    def _partial_match_length(self, text: str) -> int:
        """The length of the longest suffix of `text` that is a proper prefix of a stop string."""
        # Text that this loop skips is sent to the client, so it is never scanned again.
        for start in range(len(text)):
            end = text[start:]
            if any(stop.startswith(end) and stop != end for stop in self._stop_strings):
                return len(end)
        return 0
