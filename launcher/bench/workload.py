"""The requests of a benchmark: generated, from a file of prompts, or from a trace.

Each run has new prompts or a new cache salt, to avoid prefix cache hits on earlier runs.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import tee
from pathlib import Path
from typing import Any, NamedTuple, Self
from uuid import uuid4

from pydantic import model_validator

from launcher.api_client import Json
from launcher.bench.config import BenchOptions, Load, RequestSampling
from launcher.bench.lengths import UniformLengths
from launcher.bench.prompts import Vocabulary, make_prompt, new_offset
from launcher.bench.recording import RecordedConversation, Recording
from launcher.bench.trace_files import MAX_REQUESTS, Lines, read_trace
from launcher.config.parsing import Count, Positive
from launcher.harness import JsonlRecord, read_lines
from launcher.text import note
from topology.errors import Refused

LONG_SESSION_SECONDS = 3600


class Turn(NamedTuple):
    make_body: Callable[[], Json]  # called only when it is sent, as a long trace's prompts would not fit in memory
    pause: float = 0.0  # seconds from the end of the previous answer


@dataclass(frozen=True)
class Conversation:
    """Requests that are sent one after another."""

    turns: Sequence[Turn]
    appends_answers: bool = False  # each turn's prompt follows the earlier prompts and their answers
    cache_salt: str | None = None
    start: float = 0.0  # seconds from the start of the run or, for a sub-agent, of its parent
    sub_agents: "Sequence[Conversation]" = ()


def _generated_turn(
    vocabulary: Vocabulary, spans: Sequence[range], offset: int, max_tokens: int, pause: float = 0.0
) -> Turn:
    return Turn(lambda: {"prompt": make_prompt(vocabulary, spans, offset), "max_tokens": max_tokens}, pause)


class Workload(ABC):
    has_own_prompts = False
    is_trace = False
    longest_request = 0  # prompt plus output tokens; 0 if only the server can tokenize the prompts
    _warm_up_lengths = (16, 4)

    def __init__(self, options: BenchOptions) -> None:
        self._options = options
        rates = [Load(rate=rate) for rate in options.rate or ()]
        self.loads = rates or [Load(concurrency=concurrency) for concurrency in options.concurrency]

    @abstractmethod
    def num_requests(self, load: Load) -> int: ...

    @abstractmethod
    def num_output_tokens(self, load: Load) -> int: ...

    @abstractmethod
    def conversations(self, vocabulary: Vocabulary, load: Load, max_model_len: int | None) -> list[Conversation]: ...

    def num_too_long(self, max_model_len: int | None) -> int:
        """The requests that `conversations` leaves out."""
        return 0

    def check_fits(self, max_model_len: int | None) -> None:  # noqa: B027
        """Raises Refused if the workload cannot run with this context length."""

    def warm_up(self, vocabulary: Vocabulary) -> list[Conversation]:
        input_tokens, output_tokens = self._warm_up_lengths
        return [
            Conversation([_generated_turn(vocabulary, [range(input_tokens)], new_offset(), output_tokens)])
            for _ in range(self._options.warmup)
        ]


def load_workload(options: BenchOptions) -> Workload:
    path = options.workload_file
    if path and not path.expanduser().exists():
        raise Refused(f"--workload {path} is not random, shared-prefix, chat or a file that exists.")
    lines, lines_again = tee(read_lines(path) if path else ())  # a pipe can be read only once
    if path and (recording := read_trace(path, lines)):
        return TraceWorkload(options, path, recording)
    if options.duration and (not options.rate or options.requests):
        raise Refused("--duration needs a trace or --rate, and with --rate cannot be combined with --requests.")
    if options.speedup:
        raise Refused(f"--speedup needs a trace, and {path} has prompts without times. Give --rate.")
    return PromptFileWorkload(options, path, lines_again) if path else GeneratedWorkload(options)


def _requests_in_duration(options: BenchOptions, load: Load) -> int | None:
    return max(round(load.rate * options.duration), 1) if options.duration and load.rate else None


class GeneratedWorkload(Workload):
    """Lengths depend only on --seed, so all deployments and load levels get the same."""

    def __init__(self, options: BenchOptions) -> None:
        super().__init__(options)
        self._prefix_tokens = options.prefix_tokens if options.has_shared_prefix else 0
        self._turns = options.turns if options.workload_kind == "chat" else 1
        longest_run = self._lengths(max(self.loads, key=self.num_requests))
        self.longest_request = self._prefix_tokens + max(sum(map(sum, turns)) for turns in longest_run)
        input_tokens, output_tokens = longest_run[0][0]
        self._warm_up_lengths = (self._prefix_tokens + input_tokens, min(4, output_tokens))

    def num_requests(self, load: Load) -> int:
        num_conversations = _requests_in_duration(self._options, load)
        return num_conversations * self._turns if num_conversations else self._options.requests or 100

    def num_output_tokens(self, load: Load) -> int:
        return sum(output_tokens for turns in self._lengths(load) for _, output_tokens in turns)

    def check_fits(self, max_model_len: int | None) -> None:
        if not max_model_len or self.longest_request <= max_model_len:
            return
        flags = "--prefix-tokens, " if self._prefix_tokens else ""
        if self._turns > 1:
            flags += "--turns, "
        raise Refused(
            f"This workload's longest request has {self.longest_request} tokens, and the context holds "
            f"{max_model_len}. Lower {flags}--input-tokens or --output-tokens, or serve with a larger --max-model-len."
        )

    def conversations(self, vocabulary: Vocabulary, load: Load, max_model_len: int | None) -> list[Conversation]:
        offset = new_offset()
        prefix = own = range(self._prefix_tokens)
        conversations = []
        for lengths in self._lengths(load):
            turns: list[Turn] = []
            for input_tokens, output_tokens in lengths:
                own = range(own.stop, own.stop + input_tokens)
                turns.append(_generated_turn(vocabulary, [own] if turns else [prefix, own], offset, output_tokens))
            conversations.append(Conversation(turns, appends_answers=len(turns) > 1))
        return conversations

    def _lengths(self, load: Load) -> list[list[tuple[int, int]]]:
        """The input and output lengths of each conversation's turns."""
        options = self._options
        default_length = 1024 if options.workload_kind == "random" else 128
        input_lengths = options.input_tokens or UniformLengths(default_length, default_length)
        rng = random.Random(f"lengths {options.seed}")  # independent of the arrival times, which use the same seed
        lengths = [(input_lengths.draw(rng), options.output_tokens.draw(rng)) for _ in range(self.num_requests(load))]
        return [lengths[first : first + self._turns] for first in range(0, len(lengths), self._turns)]


class PromptRow(RequestSampling, JsonlRecord):
    prompt: str | list[Count] | None = None
    messages: list[dict[str, Any]] | None = None
    max_tokens: Positive | None = None
    seed: int | None = None

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if bool(self.prompt) == bool(self.messages):
            raise ValueError("give either 'prompt' or 'messages', and not an empty one")
        return self


class PromptFileWorkload(Workload):
    has_own_prompts = True

    def __init__(self, options: BenchOptions, path: Path, lines: Lines) -> None:
        super().__init__(options)
        rng = random.Random(f"lengths {options.seed}")
        rows = (PromptRow.from_line(line, f"{path}, line {number}") for number, line in lines)
        self._bodies = [
            {"max_tokens": options.output_tokens.draw(rng)} | row.model_dump(exclude_none=True) for row in rows
        ]
        most_requests = max(map(self._num_asked, self.loads))
        if len(self._bodies) < most_requests:
            asked = "--rate and --duration make" if options.duration else "--requests is"
            raise Refused(
                f"{asked} {most_requests}, but {path} has {len(self._bodies)} rows, and repeats would hit "
                "the prefix cache. Lower it, or add rows."
            )

    def num_requests(self, load: Load) -> int:
        return min(self._num_asked(load), len(self._bodies))  # a sweep may raise the rate

    def _num_asked(self, load: Load) -> int:
        return _requests_in_duration(self._options, load) or self._options.requests or len(self._bodies)

    def num_output_tokens(self, load: Load) -> int:
        return sum(body["max_tokens"] for body in self._bodies[: self.num_requests(load)])

    def conversations(self, vocabulary: Vocabulary, load: Load, max_model_len: int | None) -> list[Conversation]:
        salt = uuid4().hex  # one for the whole run: its rows may share prefixes, as real traffic does
        bodies = self._bodies[: self.num_requests(load)]
        return [Conversation([Turn(partial(dict, body))], cache_salt=salt) for body in bodies]


class TraceWorkload(Workload):
    is_trace = True

    def __init__(self, options: BenchOptions, path: Path, recording: Recording) -> None:
        super().__init__(options)
        given = options.model_fields_set
        if "output_tokens" in given:
            raise Refused(f"--output-tokens does not apply to {path}, which has its own lengths. Leave it out.")
        speedups = options.speedup or (1.0,)
        if recording.is_timed and not given & {"rate", "concurrency"}:
            self.loads = [Load(speedup=speedup) for speedup in speedups]
        elif recording.is_timed and options.speedup:
            raise Refused("--rate and --concurrency replace the trace's arrival times, so leave out --speedup.")
        elif len(speedups) > 1:
            raise Refused(f"{path} has no start times, so --speedup only shortens its pauses. Give one number.")
        else:
            self.loads = [load._replace(speedup=speedups[0]) for load in self.loads]

        self._path = path
        self._recording = recording.cut(options.duration, options.requests)
        self._turns = self._recording.all_turns()
        if not self._turns:
            raise Refused(f"{path} has no request in its first {options.duration:g} seconds. Raise --duration.")
        if not options.duration and (longest := max(turn.time for turn in self._turns)) > LONG_SESSION_SECONDS:
            note(f"note: a session in {path} lasts {longest / 3600:.1f} hours. --duration keeps each one's start.")
        if not recording.is_complete and len(self._turns) == len(recording.all_turns()):
            raise Refused(f"{path} has over {MAX_REQUESTS} requests. Replay a part, with --duration or --requests.")
        self.longest_request = max(turn.num_tokens for turn in self._turns)

    def num_requests(self, load: Load) -> int:
        return len(self._turns)

    def num_output_tokens(self, load: Load) -> int:
        return sum(turn.output_tokens for turn in self._turns)

    def num_too_long(self, max_model_len: int | None) -> int:
        return sum(turn.num_tokens > max_model_len for turn in self._turns) if max_model_len else 0

    def check_fits(self, max_model_len: int | None) -> None:
        if self.num_too_long(max_model_len) == len(self._turns):
            shortest = min(turn.num_tokens for turn in self._turns)
            raise Refused(
                f"The shortest request of {self._path} has {shortest} tokens, and the context holds {max_model_len}. "
                "Serve with a larger --max-model-len."
            )

    def conversations(self, vocabulary: Vocabulary, load: Load, max_model_len: int | None) -> list[Conversation]:
        offset, speedup = new_offset(), load.speedup or 1

        def replay(recorded: RecordedConversation) -> Conversation:
            turns = [
                _generated_turn(vocabulary, turn.spans, offset, turn.output_tokens, turn.pause / speedup)
                for turn in recorded.turns
                if not max_model_len or turn.num_tokens <= max_model_len
            ]
            return Conversation(turns, start=recorded.start / speedup, sub_agents=[*map(replay, recorded.sub_agents)])

        conversations = map(replay, self._recording.conversations)
        return [each for each in conversations if each.turns or each.sub_agents]
