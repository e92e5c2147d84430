"""An answer in the format of OpenAI's Responses API, whole or as a stream of events."""

import re
import time
from itertools import count
from typing import Any

import msgspec

from disagg.router.apis.translated.reply_writer import Block, ReplyWriter
from disagg.router.apis.translated.response_tools import INPUT, CallForm
from disagg.router.apis.translated.translation import without_nulls
from disagg.router.errors import ApiError, Json
from disagg.router.http import ApiRequest

# The response repeats these fields of the request, which have these defaults.
REPEATED_FIELDS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
# For each type of item: the prefix of its id, and the name of the events that carry its text.
ITEM_TYPES = {
    "reasoning": ("rs", "response.reasoning_text"),
    "message": ("msg", "response.output_text"),
    "function_call": ("fc", "response.function_call_arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input"),
    "tool_search_call": ("tsc", None),
}
INPUT_START = re.compile(rf'\s*\{{\s*"{INPUT}"\s*:\s*"'.encode())
# The contents of a JSON string, up to its last complete character. A surrogate pair is two escapes.
WHOLE_CHARACTERS = re.compile(rb'(?i)(?:[^"\\]++|\\[^u]|\\u(?!d[89ab])....|\\u....\\u....)*+')


class CustomInput:
    """Incrementally extracts a custom tool's input from the JSON arguments of the function that represents it."""

    def __init__(self) -> None:
        self._position = 0

    def read_more(self, arguments: bytearray) -> str:
        if not self._position and (start := INPUT_START.match(arguments)):
            self._position = start.end()
        whole = WHOLE_CHARACTERS.match(arguments, self._position) if self._position else None
        if not whole:
            return ""
        try:
            text = msgspec.json.decode(b'"%b"' % whole[0], type=str)
        except ValueError:  # the call ends in an error
            return ""
        self._position = whole.end()
        return text


class ResponseWriter(ReplyWriter):
    def __init__(self, request: ApiRequest, call_forms: dict[str, CallForm]) -> None:
        super().__init__(request)
        self._call_forms = call_forms
        self._custom_input = CustomInput()  # of the last block
        given = REPEATED_FIELDS | without_nulls(request.body)
        self._repeated = {name: msgspec.Raw(msgspec.json.encode(given[name])) for name in REPEATED_FIELDS}
        self._created_at = int(time.time())
        self._sequence_numbers = count()

    def encode(self, event: Json) -> bytes:
        return super().encode(event | {"sequence_number": next(self._sequence_numbers)})

    def response(self) -> Json:
        usage = self.usage
        is_cut = self.finish_reason == "length"
        return self._empty_response() | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def on_start(self) -> list[Json]:
        return [{"type": f"response.{name}", "response": self._empty_response()} for name in ("created", "in_progress")]

    def on_block_start(self, block: Block) -> list[Json]:
        item: Json = self._item(block) | {"status": "in_progress"}
        added = {"type": "response.output_item.added", "output_index": block.index}
        if block.kind == "call":
            self._custom_input = CustomInput()
            return [added | {"item": item}]
        part_added = self._event("response.content_part.added", block, part=item["content"][0])
        return [added | {"item": item | {"content": []}}, part_added]

    def on_text(self, block: Block, text: str) -> list[Json]:
        item_type = self._item_type(block)
        _, event = ITEM_TYPES[item_type]
        if item_type == "custom_tool_call":
            text = self._custom_input.read_more(block.utf8)
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        return [self._event(f"{event}.delta", block, delta=text, **logprobs)] if event and text else []

    def on_block_end(self, block: Block) -> list[Json]:
        item = self._item(block)
        text_done = f"{ITEM_TYPES[item['type']][1]}.done"
        match item["type"]:
            case "function_call":
                events = [self._event(text_done, block, name=item["name"], arguments=item["arguments"])]
            case "custom_tool_call":
                events = [self._event(text_done, block, input=item["input"])]
            case "tool_search_call":
                events = []
            case _:
                logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
                part_done = self._event("response.content_part.done", block, part=item["content"][0])
                events = [self._event(text_done, block, text=block.text, **logprobs), part_done]
        return [*events, {"type": "response.output_item.done", "output_index": block.index, "item": item}]

    def is_runnable(self, call: Block) -> bool:
        has_input = self._item_type(call) != "custom_tool_call" or bool(INPUT_START.match(call.utf8))
        return has_input and super().is_runnable(call)

    def on_finish(self) -> list[Json]:
        response = self.response()
        return [{"type": f"response.{response['status']}", "response": response}]

    def on_error(self, error: ApiError) -> list[Json]:
        failure = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return [{"type": "response.failed", "response": self._empty_response() | failure}]

    def _empty_response(self) -> Json:
        return {
            "id": f"resp_{self.response_id}",
            "object": "response",
            "created_at": self._created_at,
            "model": self.model,
            "system_fingerprint": self.summary.fingerprint,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            **self._repeated,
        }

    def _item(self, block: Block) -> Json:
        item_type = self._item_type(block)
        item = {"id": self._item_id(block), "status": "incomplete" if block.is_cut else "completed", "type": item_type}
        if item_type == "reasoning":
            return item | {"summary": [], "content": [{"type": "reasoning_text", "text": block.text}]}
        if item_type == "message":
            part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
            return item | {"role": "assistant", "content": [part]}
        call = item | {"call_id": block.call_id, **self._call_form(block).fields}
        if item_type == "custom_tool_call":
            return call | {"input": CustomInput().read_more(block.utf8)}
        return call | {"arguments": (block.arguments() or {}) if item_type == "tool_search_call" else block.text}

    def _item_type(self, block: Block) -> str:
        if block.kind == "call":
            return self._call_form(block).type
        return "message" if block.kind == "text" else "reasoning"

    def _call_form(self, call: Block) -> CallForm:
        """Defaults to a function call, as vLLM lets through calls to tools that the request did not declare."""
        return self._call_forms.get(call.name) or CallForm("function_call", {"name": call.name})

    def _item_id(self, block: Block) -> str:
        return f"{ITEM_TYPES[self._item_type(block)][0]}_{self.response_id}_{block.index}"

    def _event(self, kind: str, block: Block, **fields: Any) -> Json:
        position: Json = {} if block.kind == "call" else {"content_index": 0}
        return {"type": kind, "item_id": self._item_id(block), "output_index": block.index, **position, **fields}
