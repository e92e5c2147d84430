"""Adapts tools, earlier tool calls and their results to what the chat template supports.

Many templates render only some of these. Granite's and SmolLM3's drop calls, and DeepSeek's drops the tools. Whatever a
template would drop is written into the message text instead, in the model's own syntax. That syntax's control tokens
are marked as trusted; the client's names, arguments and results are not.
"""

from itertools import groupby
from typing import Any

from pydantic_core import from_json

from disagg.router.apis.structured.syntax import Slot, ToolSyntax, write_json
from disagg.router.apis.text.chat_template import ToolSupport
from disagg.router.apis.text.control_tokens import ControlTokens
from disagg.router.errors import Json

INSTRUCTIONS = """You can call these functions:

{tools}

To call one, write exactly this form, with its name and its arguments:

{example}

You will then be given the result. If no function is needed, answer directly."""


def adapt_messages(
    messages: list[Json], tools: list[Json], syntax: ToolSyntax, support: ToolSupport, controls: ControlTokens
) -> list[Json]:
    if not support.shows_calls and any(message.get("tool_calls") for message in messages):
        syntax = syntax.map_literals(controls.mark)
    adapted: list[Json] = []
    for message in _results_in_order(messages):
        if message.get("tool_calls"):
            message = _adapt_calls(message, syntax, support)
        elif isinstance(message.get("tool_call_id"), str):
            message = message | {"tool_call_id": _fit_id(message["tool_call_id"], syntax)}
        adapted.append(message)
    return _results_from_user(adapted, controls) if tools and not support.knows_results else adapted


def describe_tools(tools: list[Json], syntax: ToolSyntax, controls: ControlTokens) -> str:
    """Instructions on the tools for the system message, if the template does not render them itself."""
    example = {"id": _fit_id("", syntax), "function": {"name": "function_name", "arguments": {"parameter": "value"}}}
    listed = "\n".join(write_json(tool["function"]) for tool in tools)
    return INSTRUCTIONS.format(tools=listed, example=write_calls([example], syntax.map_literals(controls.mark)))


def write_calls(calls: list[Json], syntax: ToolSyntax) -> str:
    written = []
    for call in calls:
        function = call["function"]
        slots: dict[str | Slot, str] = {
            Slot.ID: call["id"],
            Slot.ARGUMENTS: _write_arguments(function["arguments"], syntax),
        }
        written.append("".join(slots.get(piece, str(piece)) for piece in syntax.spell_call(function["name"])))
    return syntax.triggers[0] + syntax.opening + syntax.separator.join(written) + syntax.closing


def _results_in_order(messages: list[Json]) -> list[Json]:
    """Sorts tool results into the order of their calls. Few templates show call ids, so models match by position."""
    ordered: list[Json] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results and ordered:
            order = {call["id"]: index for index, call in enumerate(ordered[-1].get("tool_calls", ()))}
            run.sort(key=lambda result: order.get(str(result.get("tool_call_id")), len(order)))
        ordered += run
    return ordered


def _results_from_user(messages: list[Json], controls: ControlTokens) -> list[Json]:
    """Merges consecutive tool results and user messages into one user turn, as many templates need alternation."""
    result = controls.mark("<tool_response>\n{}\n</tool_response>")

    def text(message: Json) -> Any:
        return result.format(message["content"]) if message["role"] == "tool" else message["content"]

    joined: list[Json] = []
    for is_users_turn, group in groupby(messages, lambda message: message["role"] in ("user", "tool")):
        turn = list(group)
        joined += [{"role": "user", "content": "\n".join(map(text, turn))}] if is_users_turn else turn
    return joined


def _adapt_calls(message: Json, syntax: ToolSyntax, support: ToolSupport) -> Json:
    # Keep the arguments as the model wrote them where possible, so that the next turn hits the prefix cache.
    as_object = support.takes_objects if support.shows_calls else bool(syntax.parameter)
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        arguments = _as_object(arguments) if as_object else _as_text(arguments)
        function = call["function"] | {"arguments": arguments}
        calls.append(call | {"id": _fit_id(call["id"], syntax), "function": function})
    if support.shows_calls:
        return message | {"tool_calls": calls}
    others = {name: value for name, value in message.items() if name != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [message["content"], write_calls(calls, syntax)]))}


def _write_arguments(arguments: Any, syntax: ToolSyntax) -> str:
    """Writes a call's arguments. XML-style syntaxes need a dict; the others accept a dict or a JSON string."""
    if not syntax.parameter:
        return _as_text(arguments)
    before, between, after = syntax.parameter
    string_mark, json_mark = syntax.type_marks
    tags = []
    for key, value in arguments.items():
        mark = string_mark if isinstance(value, str) else json_mark
        tags.append(f"{before}{key}{between}{mark}{_as_text(value)}{after}")
    return "".join(tags)


def _as_object(arguments: Json | str) -> Json:
    """Parses arguments to a dict, which many templates need. Invalid JSON is wrapped, so the model sees its mistake."""
    if not isinstance(arguments, str):
        return arguments
    try:
        parsed = from_json(arguments or "{}")
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"invalid_json": arguments}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else write_json(value)


def _fit_id(call_id: str, syntax: ToolSyntax) -> str:
    length = syntax.id_length
    return call_id[-length:].rjust(length, "0") if length else call_id
