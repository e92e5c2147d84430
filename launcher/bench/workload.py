"""Generates the requests. Each run has new prompts or a new cache salt, to avoid prefix cache hits on earlier runs."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self
from uuid import uuid4

from pydantic import model_validator

from launcher.bench.config import BenchOptions, Load, RequestSampling
from launcher.bench.lengths import UniformLengths
from launcher.config.parsing import Count, Positive
from launcher.harness import JsonlRecord
from topology.errors import Refused

Prompt = list[int] | str
PromptSampler = Callable[[int], Prompt]  # gives a random prompt of that many tokens

# Each of these words is one token in the common tokenizers.
WORDS = (  # noqa: SIM905
    "time year way day man thing life child world school state family group hand part place case week work night point "
    "home water room area money story fact month book eye job word side kind head house power hour game line end law "
    "car city name team idea body face door art war party change reason girl air force music road paper tree"
).split()


class BenchRequest(RequestSampling, JsonlRecord):
    """A generated request, or a row of a workload file."""

    prompt: str | list[Count] | None = None
    messages: list[dict[str, Any]] | None = None
    max_tokens: Positive | None = None
    seed: int | None = None

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if bool(self.prompt) == bool(self.messages):
            raise ValueError("give either 'prompt' or 'messages', and not an empty one")
        return self


@dataclass(frozen=True)
class Conversation:
    """Requests that are sent in order. Each turn's prompt is appended to the earlier prompts and their answers."""

    turns: list[BenchRequest]
    cache_salt: str | None = None


def random_tokens(vocabulary: range, count: int) -> list[int]:
    return random.Random().choices(vocabulary, k=count)


def random_words(count: int) -> str:
    return "".join(f" {word}" for word in random.Random().choices(WORDS, k=count))


class Workload:
    """The requests of a benchmark. Lengths depend only on --seed, so all deployments and load levels get the same."""

    def __init__(self, options: BenchOptions) -> None:
        self._options = options
        path = options.workload_file
        if path and not path.expanduser().exists():
            raise Refused(f"--workload {path} is not random, shared-prefix, chat or a file that exists.")
        self._rows = BenchRequest.read_file(path) if path else []
        self._prefix_tokens = options.prefix_tokens if options.has_shared_prefix else 0
        self._turns = options.turns if options.workload_kind == "chat" else 1

        most_requests = max(map(self.num_requests, options.loads))
        if path and len(self._rows) < most_requests:
            asked = "--rate and --duration make" if options.duration else "--requests is"
            raise Refused(
                f"{asked} {most_requests}, but {path} has {len(self._rows)} rows, and repeats would hit "
                "the prefix cache. Lower it, or add rows."
            )
        default_length = 1024 if options.workload_kind == "random" else 128
        input_lengths = options.input_tokens or UniformLengths(default_length, default_length)
        rng = random.Random(f"lengths {options.seed}")  # independent of the arrival times, which use the same seed
        self._lengths = [(input_lengths.draw(rng), options.output_tokens.draw(rng)) for _ in range(most_requests)]

    def num_requests(self, load: Load) -> int:
        if self._options.duration and load.rate:
            return max(round(load.rate * self._options.duration), 1) * self._turns
        return self._options.requests or len(self._rows) or 100

    @property
    def longest_request(self) -> int:
        """Prompt plus output tokens. 0 for a workload file, since only the server can tokenize its prompts."""
        if self._rows:
            return 0
        return self._prefix_tokens + max(sum(map(sum, turns)) for turns in self._by_conversation(len(self._lengths)))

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

    def warm_up(self, sample_prompt: PromptSampler) -> list[Conversation]:
        input_tokens, output_tokens = self._lengths[0]
        length = 16 if self._rows else self._prefix_tokens + input_tokens
        return [
            Conversation([BenchRequest(prompt=sample_prompt(length), max_tokens=min(4, output_tokens))])
            for _ in range(self._options.warmup)
        ]

    def conversations(self, sample_prompt: PromptSampler, load: Load) -> list[Conversation]:
        num_requests = self.num_requests(load)
        if self._rows:
            salt = uuid4().hex  # one for the whole run: its rows may share prefixes, as real traffic does
            return [
                Conversation([row.model_copy(update={"max_tokens": row.max_tokens or output_tokens})], salt)
                for row, (_, output_tokens) in zip(self._rows, self._lengths[:num_requests], strict=False)
            ]
        prefix = sample_prompt(self._prefix_tokens)
        conversations = []
        for lengths in self._by_conversation(num_requests):
            turns: list[BenchRequest] = []
            for input_tokens, output_tokens in lengths:
                prompt = sample_prompt(input_tokens)
                if not turns:
                    prompt = prefix + prompt  # type: ignore[operator]  # both are text, or both are token ids
                turns.append(BenchRequest(prompt=prompt, max_tokens=output_tokens))
            conversations.append(Conversation(turns))
        return conversations

    def _by_conversation(self, num_requests: int) -> list[list[tuple[int, int]]]:
        """The input and output lengths of each conversation's turns."""
        lengths = self._lengths[:num_requests]
        return [lengths[first : first + self._turns] for first in range(0, num_requests, self._turns)]
