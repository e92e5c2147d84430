"""An answer in the format of Anthropic's messages, whole or as a stream of events."""

from pydantic_core import from_json

from disagg.router.apis.translated.reply_writer import Block, ReplyWriter
from disagg.router.errors import ApiError, Json
from disagg.router.http import ApiRequest

STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}
# For each kind of block: the type of its deltas, and their field.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(ReplyWriter):
    def __init__(self, request: ApiRequest, max_tokens: int) -> None:
        super().__init__(request)
        self._max_tokens = max_tokens

    def response(self) -> Json:
        content = [_whole_block(block) for block in self.blocks]
        return self._empty_message() | self._stop() | {"content": content}

    def on_start(self) -> list[Json]:
        return [{"type": "message_start", "message": self._empty_message()}]

    def on_block_start(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _whole_block(block)}]

    def on_text(self, block: Block, text: str) -> list[Json]:
        kind, field = DELTAS[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}]

    def on_block_end(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def on_finish(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, {"type": "message_stop"}]

    def on_error(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def _empty_message(self) -> Json:
        return {
            "id": f"msg_{self.response_id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "system_fingerprint": self.summary.fingerprint,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        reason = STOP_REASONS.get(self.finish_reason or "") or ("stop_sequence" if self.stop_string else "end_turn")
        if reason == "max_tokens" and self.usage.completion_tokens < self._max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": self.stop_string if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # in this API, the two add up to the prompt
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _whole_block(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = block.arguments()
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments or _partial_input(block)}


def _partial_input(call: Block) -> Json:
    """Parses arguments that max_tokens cut short, in the same way as Anthropic's client does for a stream."""
    try:
        arguments = from_json(call.utf8, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}
