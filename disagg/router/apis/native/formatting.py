"""A choice's output as JSON: the chunks of a stream, or its part of a whole response."""

import time
from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from disagg.protocol import Logprobs
from disagg.router.apis.native.serving import GenerationRequest, ServedModel
from disagg.router.apis.structured.output_parser import MessageDelta
from disagg.router.errors import Json
from disagg.router.http import ApiRequest


class TokenLogprobs(NamedTuple):
    token_id: int
    logprobs: Logprobs | None  # a prompt's first token has none
    text_offset: int  # where the token starts in the choice's text


@dataclass(slots=True)
class ChoiceOutput:
    """A part of a choice, or all of it. It grows in compact forms, so that encoding it is little more than a copy."""

    index: int
    utf8: bytearray = field(default_factory=bytearray)
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    # For each list in the API's `logprobs`: the JSON of its items, each followed by a comma.
    logprobs: defaultdict[str, bytearray] = field(default_factory=lambda: defaultdict(bytearray))
    prompt_logprobs: bytearray = field(default_factory=bytearray)  # likewise
    message: MessageDelta | None = None  # the text's parts, if it is parsed
    finish_reason: str | None = None
    stop_string: str | None = None

    @property
    def text(self) -> str:
        return self.utf8.decode()

    @property
    def num_bytes(self) -> int:
        logprobs_bytes = len(self.prompt_logprobs) + sum(map(len, self.logprobs.values()))
        return len(self.utf8) + self.token_ids.itemsize * len(self.token_ids) + logprobs_bytes


class ResponseFormatter(ABC):
    """Writes outputs in the format of one API."""

    id_prefix: str
    response_object: str
    chunk_object: str

    def __init__(self, model: ServedModel, request: ApiRequest, body: GenerationRequest) -> None:
        self.body = body
        self.tokenizer = model.tokenizer
        self._ticket = request.ticket
        self.header: Json = {
            "id": f"{self.id_prefix}-{request.request_id}",
            "object": self.chunk_object if body.stream else self.response_object,
            "created": int(time.time()),
            "model": model.name,
        }

    @abstractmethod
    def format_content(self, output: ChoiceOutput) -> Json:
        """The fields of a choice that hold its text."""

    @abstractmethod
    def format_logprobs(self, entries: list[TokenLogprobs]) -> Json:
        """A choice's `logprobs`. Each of its fields is a list."""

    def token_text(self, token_id: int) -> str:
        """How logprobs name a token."""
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

    def place_prompt_logprobs(self, choice: Json, prompt_logprobs: msgspec.Raw) -> None:
        choice["prompt_logprobs"] = prompt_logprobs

    def format_choice(self, output: ChoiceOutput) -> Json:
        choice = {"index": output.index, **self.format_content(output)}
        logprobs = {name: _as_list(items) for name, items in output.logprobs.items()}
        choice["logprobs"] = logprobs or None
        if self.body.return_token_ids:
            choice["token_ids"] = output.token_ids.tolist()
        choice["finish_reason"] = output.finish_reason
        if output.stop_string:
            choice["stop_reason"] = output.stop_string
        if output.prompt_logprobs:
            self.place_prompt_logprobs(choice, _as_list(output.prompt_logprobs))
        return choice

    def envelope(self, choices: list[Json]) -> Json:
        """The fingerprint is read only now, as the weights may still have been loading when the request came."""
        return {**self.header, "system_fingerprint": self._ticket.fingerprint, "choices": choices}

    def encode_chunk(self, output: ChoiceOutput, usage: Json | None = None) -> bytes:
        chunk = self.envelope([self.format_choice(output)])
        if usage:
            chunk["usage"] = usage
        return msgspec.json.encode(chunk)

    def chunk_template(self, index: int) -> tuple[bytes, bytes] | None:
        """What comes before and after the JSON of the text, in a choice's chunks other than its first and last.

        None if those chunks differ in more than their text.
        """
        body = self.body
        if body.return_token_ids or body.num_logprobs() is not None or body.stream_options.continuous_usage_stats:
            return None
        before, _, after = self.encode_chunk(ChoiceOutput(index, bytearray(b"?"))).rpartition(b'"?"')
        return before, after


def _as_list(items: bytearray) -> msgspec.Raw:
    return msgspec.Raw(b"[" + items[:-1] + b"]")
