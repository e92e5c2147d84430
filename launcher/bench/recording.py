"""Recorded traffic in one form, whatever its file format: lengths, shared prefixes, arrival times and pauses.

A recording has no text. Each prompt is a list of spans of numbers, which `prompts.py` turns into tokens.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

NUM_NUMBERS = 1 << 62


class RecordedTurn(NamedTuple):
    spans: tuple[range, ...]
    output_tokens: int
    pause: float = 0.0  # seconds from the end of the previous answer in its conversation
    time: float = 0.0  # seconds from the start of its conversation, as recorded

    @property
    def num_tokens(self) -> int:
        """The context that it needs."""
        return sum(map(len, self.spans)) + self.output_tokens


class RecordedConversation(NamedTuple):
    turns: tuple[RecordedTurn, ...]
    start: float = 0.0  # seconds from the start of the recording or, for a sub-agent, of its parent
    sub_agents: "tuple[RecordedConversation, ...]" = ()

    def all_turns(self) -> Iterator[RecordedTurn]:
        yield from self.turns
        for sub_agent in self.sub_agents:
            yield from sub_agent.all_turns()

    def until(self, seconds: float) -> "RecordedConversation":
        left = seconds - self.start
        turns = tuple(turn for turn in self.turns if turn.time < left)
        return RecordedConversation(turns, self.start, tuple(each.until(left) for each in self.sub_agents))

    def head(self, num_turns: int) -> "RecordedConversation":
        """Its first turns, in the order of `all_turns`."""
        turns = self.turns[:num_turns]
        num_left, sub_agents = num_turns - len(turns), []
        for sub_agent in self.sub_agents:
            sub_agents.append(sub_agent.head(num_left))
            num_left -= sum(1 for _ in sub_agents[-1].all_turns())
        return RecordedConversation(turns, self.start, tuple(sub_agents))


@dataclass(frozen=True)
class Recording:
    conversations: list[RecordedConversation]  # in the order of their starts
    is_timed: bool  # whether the starts were recorded
    is_complete: bool = True  # false if the file has more requests than were read

    def all_turns(self) -> list[RecordedTurn]:
        return [turn for conversation in self.conversations for turn in conversation.all_turns()]

    def cut(self, seconds: float | None, num_requests: int | None) -> "Recording":
        """Its first seconds, and of those its first requests. Without recorded starts, each conversation's seconds."""
        kept = []
        for conversation in self.conversations:
            if seconds is not None:
                conversation = conversation.until(seconds)
            if num_requests is not None:
                conversation = conversation.head(num_requests)
            if count := sum(1 for _ in conversation.all_turns()):
                kept.append(conversation)
                num_requests = None if num_requests is None else num_requests - count
        return replace(self, conversations=kept)


def shared_span(scope: str, start: int, num_tokens: int) -> range:
    """Tokens `start` onward of an endless text. Equal scopes have the same text, and different ones unrelated texts."""
    first = (xxh3_64_intdigest(scope.encode()) + start) % NUM_NUMBERS
    return range(first, first + num_tokens)


def fit_spans(prefix: Iterable[range], num_tokens: int, own_scope: str) -> tuple[range, ...]:
    """The spans of a prompt that begins with `prefix`: cut to this length, or continued with tokens of its own."""
    spans = []
    for span in prefix:
        if span := span[:num_tokens]:
            spans.append(span)
            num_tokens -= len(span)
    return (*spans, shared_span(own_scope, 0, num_tokens)) if num_tokens else tuple(spans)
