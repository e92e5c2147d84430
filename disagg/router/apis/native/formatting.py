"""A choice's output as JSON: the chunks of a stream, or its part of a whole response."""

import time
from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from disagg.protocol import Logprobs
from disagg.router.apis.events import Delta
from disagg.router.apis.native.serving import GenerationRequest, ServedModel
from disagg.router.errors import Json
from disagg.router.http import ApiRequest

ChunkT = TypeVar("ChunkT", covariant=True)


class TokenLogprobs(NamedTuple):
    token_id: int
    logprobs: Logprobs | None  # a prompt's first token has none
    text_offset: int  # where the token starts in the choice's text


@dataclass(slots=True)
class ChoiceOutput:
    """Part or all of a choice's output. It is stored already encoded, so formatting it is little more than a copy."""

    index: int
    utf8: bytearray = field(default_factory=bytearray)
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    # For each list in the API's `logprobs`: the JSON of its items, each followed by a comma.
    logprobs: defaultdict[str, bytearray] = field(default_factory=lambda: defaultdict(bytearray))
    prompt_logprobs: bytearray = field(default_factory=bytearray)  # likewise
    prompt_token_ids: memoryview | None = None
    deltas: list[Delta] | None = None  # the text split into reasoning, content and calls, if it is parsed
    finish_reason: str | None = None
    stop_string: str | None = None
    echo: str = ""  # precedes the text; the choices of a prompt share one string

    @property
    def text(self) -> str:
        return self.echo + self.utf8.decode()


class ChunkWriter(Protocol[ChunkT]):
    """Makes the chunks of a stream."""

    def write(self, output: ChoiceOutput, usage: Json | None) -> ChunkT: ...

    def write_text(self, index: int, text: str) -> ChunkT:
        """A fast path for `write`, for any chunk after a choice's first that has only text."""


class OutputsAsTheyAre:
    """The ChunkWriter for an API that does its own formatting."""

    def write(self, output: ChoiceOutput, usage: Json | None) -> ChoiceOutput:
        return output

    def write_text(self, index: int, text: str) -> ChoiceOutput:
        return ChoiceOutput(index, bytearray(text.encode()))


class ResponseFormatter(ABC):
    """Writes outputs as the JSON of completions or of chat completions. It is a ChunkWriter."""

    id_prefix: str
    response_object: str
    chunk_object: str

    def __init__(self, model: ServedModel, request: ApiRequest, body: GenerationRequest) -> None:
        self.body = body
        self.tokenizer = model.tokenizer
        self._summary = request.summary
        self.header: Json = {
            "id": f"{self.id_prefix}-{request.response_id}",
            "object": self.chunk_object if body.stream else self.response_object,
            "created": int(time.time()),
            "model": body.model or model.name,
        }
        self._templates: dict[tuple[int, str | None], tuple[bytes, bytes]] = {}  # the JSON around a chunk's text

    @abstractmethod
    def format_content(self, output: ChoiceOutput) -> Json:
        """The fields of a choice that hold its text."""

    @abstractmethod
    def format_logprobs(self, entries: list[TokenLogprobs]) -> Json:
        """A choice's `logprobs`. Each of its fields is a list."""

    def token_text(self, token_id: int) -> str:
        """The token's name in logprobs."""
        if self.body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return self.tokenizer.token_bytes(token_id).decode(errors="backslashreplace")

    def add_logprobs(self, output: ChoiceOutput, entries: list[TokenLogprobs]) -> None:
        for name, items in self.format_logprobs(entries).items():
            output.logprobs[name] += msgspec.json.encode(items)[1:-1] + b","

    def add_prompt_logprobs(self, output: ChoiceOutput, entries: list[TokenLogprobs]) -> None:
        """In vLLM's format. The rank of a token that is not among the most likely is unknown."""
        for entry in entries:
            by_id = None
            if entry.logprobs:
                ranked: list[tuple[int | None, tuple[int, float]]] = [(None, (entry.token_id, entry.logprobs.chosen))]
                ranked += enumerate(entry.logprobs.top, 1)
                by_id = {
                    token_id: {"logprob": logprob, "rank": rank, "decoded_token": self.token_text(token_id)}
                    for rank, (token_id, logprob) in ranked
                }
            output.prompt_logprobs += msgspec.json.encode(by_id) + b","

    def place_prompt_field(self, choice: Json, name: str, value: msgspec.Raw) -> None:
        choice[name] = value

    def format_choice(self, output: ChoiceOutput) -> Json:
        choice = {"index": output.index, **self.format_content(output)}
        logprobs = {name: _as_list(items) for name, items in output.logprobs.items()}
        choice["logprobs"] = logprobs or None
        if self.body.return_token_ids:
            choice["token_ids"] = output.token_ids.tolist()
        choice["finish_reason"] = output.finish_reason
        spans = self._summary.timelines[output.index].weights if output.finish_reason else ()
        if any(each.fingerprint != self._summary.fingerprint for each in spans):  # it was kept across an update
            choice["weight_versions"] = [
                {"start": each.start, "system_fingerprint": each.fingerprint} for each in spans
            ]
        if output.stop_string:
            choice["stop_reason"] = output.stop_string
        if output.prompt_logprobs:
            self.place_prompt_field(choice, "prompt_logprobs", _as_list(output.prompt_logprobs))
        if output.prompt_token_ids:
            token_ids = msgspec.Raw(msgspec.json.encode(output.prompt_token_ids.tolist()))
            self.place_prompt_field(choice, "prompt_token_ids", token_ids)
        return choice

    def envelope(self, choices: list[Json]) -> Json:
        """Reads the fingerprint each time, as the weights may still have been loading when the request arrived."""
        return {**self.header, "system_fingerprint": self._summary.fingerprint, "choices": choices}

    def write(self, output: ChoiceOutput, usage: Json | None) -> bytes:
        chunk = self.envelope([self.format_choice(output)])
        if usage:
            chunk["usage"] = usage
        return msgspec.json.encode(chunk)

    def write_text(self, index: int, text: str) -> bytes:
        key = index, self._summary.fingerprint
        if key not in self._templates:
            before, _, after = self.write(ChoiceOutput(index, bytearray(b"?")), None).rpartition(b'"?"')
            self._templates[key] = before, after
        return msgspec.json.encode(text).join(self._templates[key])


def count_usage(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def _as_list(items: bytearray) -> msgspec.Raw:
    return msgspec.Raw(b"[" + items[:-1] + b"]")
