"""Renders the chat template. Probes what it supports, adapts messages to that, and checks that it drops none."""

import inspect
import re
import secrets
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal, get_args

from disagg.router.apis.images.processors import ImageProcessor
from disagg.router.apis.text.control_tokens import ControlTokens, MarkedText
from disagg.router.apis.text.image_marks import ImageTexts, TemplateImages
from disagg.router.apis.text.marked_template import MarkedTemplate, template_source
from disagg.router.errors import ApiError, Json

ReasoningEffort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]  # in rising order
EFFORTS: tuple[str, ...] = get_args(ReasoningEffort)
PROBED_QUESTION = {"role": "user", "content": "probed_question"}
PROBED_ANSWER = {"role": "assistant", "content": "probed_answer"}


@dataclass(frozen=True)
class ToolSupport:
    shows_tools: bool
    shows_calls: bool
    takes_objects: bool  # it expects a call's arguments as a dict, rather than a JSON string
    knows_results: bool  # it supports messages whose role is `tool`


class ChatTemplate:
    def __init__(self, tokenizer: Any, controls: ControlTokens, images: ImageProcessor | None = None) -> None:
        self.source = template_source(tokenizer.chat_template)
        self._marked = MarkedTemplate(tokenizer, controls)
        self._probe = self._marked.probe
        self._images = images and TemplateImages(self._probe, controls, images.placeholder, images.inline)
        self._knows_developer = self._names_role("developer")
        # Clients must not set apply_chat_template's own arguments: `chat_template` would run a template of theirs.
        self._reserved = {"self", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
        self._marker = str(secrets.randbits(64))  # digits, as they survive escaping and changes of case
        self.tool_support = self._probe_tools()
        self._first_only_roles = {role for role in ("system", "developer") if not self._shows_in_place(role)}
        self._refuses_system = self._refuses_first("system")
        self._efforts = [effort for effort in EFFORTS if self._takes_effort(effort)]

    def render(
        self,
        messages: list[Json],
        add_generation_prompt: bool,
        continue_final_message: bool,
        template_kwargs: Json,
        tools: list[Json],
        instructions: str = "",
        image_texts: ImageTexts | None = None,
    ) -> MarkedText:
        """`instructions` are added to the system message. `image_texts` is for messages with image marks."""
        if not self.source:
            raise ApiError(400, "This model has no chat template; use /v1/completions.", "messages")
        if self._marked.untraceable:
            message = (
                f"The model's chat template computes the token {min(self._marked.untraceable)}, so it cannot be told "
                "from a client's text. Spell it out in the template, or use /v1/completions."
            )
            raise ApiError(400, message, "messages")
        refused = self._reserved & template_kwargs.keys()
        if refused:
            raise ApiError(400, f"chat_template_kwargs may not set {min(refused)}.", "chat_template_kwargs")
        if template_kwargs.get("documents") and "documents" not in self.source:
            message = "The model's chat template would leave out documents. Put their text in a message."
            raise ApiError(400, message, "documents")

        as_read = messages
        if not self._knows_developer:
            as_read = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        as_read = _join_later_instructions(as_read, self._first_only_roles)
        if self._refuses_system:
            as_read = _with_system_in_first_question(_with_instructions(as_read, instructions))
            instructions = ""
        options = template_kwargs | {"add_generation_prompt": add_generation_prompt, "tools": tools or None}
        if template_kwargs.get("reasoning_effort") in EFFORTS:
            options["reasoning_effort"] = self._nearest_effort(template_kwargs["reasoning_effort"])
        dropped = self._find_dropped(as_read, options)
        if dropped == 0 and as_read[0]["role"] == "system" and as_read[-1]["role"] == "tool":
            as_read = _with_system_in_last_question(as_read)
            dropped = self._find_dropped(as_read, options)
        instructed = _with_instructions(as_read, instructions)
        apply = partial(self._marked.apply, options=options | {"continue_final_message": continue_final_message})
        prompt = (
            self._images.render(instructed, apply, image_texts) if self._images and image_texts else apply(instructed)
        )
        if dropped is not None:
            index = next((index for index, each in enumerate(messages) if each is as_read[dropped]), dropped)
            role = messages[index]["role"]
            message = f"The model's chat template would leave out messages.{index}, whose role is {role!r}."
            raise ApiError(400, message, "messages")
        return MarkedText(prompt)

    def _nearest_effort(self, effort: str) -> str:
        """The closest effort that the template accepts. Agents always send one, and some templates reject others."""
        highest_first = reversed(self._efforts)  # so that the higher wins a tie
        return min(highest_first, key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)), default=effort)

    def _probe_tools(self) -> ToolSupport:
        function = {"name": "probed_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": function}]
        call_id = "123456789"
        result = {"role": "tool", "tool_call_id": call_id, "content": "probed_result"}

        def shows_call(arguments: Json | str) -> bool:
            call = {"id": call_id, "type": "function", "function": {"name": "probed_call", "arguments": arguments}}
            answer = {"role": "assistant", "content": "", "tool_calls": [call]}
            return "probed_call" in self._probe([PROBED_QUESTION, answer, result], tools=tools)

        shows_tools = "probed_tool" in self._probe([PROBED_QUESTION], tools=tools)
        takes_objects = shows_call({"key": "value"})
        shows_calls = takes_objects or shows_call("{}")
        # A template may name the role only to refuse it.
        shows_result = "probed_result" in self._probe([PROBED_QUESTION, PROBED_ANSWER, result])
        knows_results = shows_tools or shows_calls or (shows_result and self._names_role("tool"))
        return ToolSupport(shows_tools, shows_calls, takes_objects, knows_results)

    def _shows_in_place(self, role: str) -> bool:
        """Whether the template keeps a mid-chat message of this role in position, and accepts further turns."""
        messages = [PROBED_QUESTION, {"role": role, "content": "probed_instruction"}]
        is_in_place = re.search(r"probed_question.*probed_instruction\s*\S", self._probe(messages), re.DOTALL)
        return bool(is_in_place and self._probe([*messages, PROBED_ANSWER, PROBED_QUESTION]))

    def _refuses_first(self, role: str) -> bool:
        with_role = [{"role": role, "content": "Hi"}, PROBED_QUESTION]
        return bool(self._probe([PROBED_QUESTION])) and not self._probe(with_role)

    def _takes_effort(self, effort: str) -> bool:
        return bool(self._probe([PROBED_QUESTION], reasoning_effort=effort, **thinking_switches(True)))

    def _names_role(self, role: str) -> bool:
        return bool(re.search(rf"""["']{role}\\?["']""", self.source))

    def _find_dropped(self, messages: list[Json], options: Json) -> int | None:
        """The index of the first message that the template leaves out of the prompt, if any.

        Searching for a message's own text is unreliable: templates trim and escape it, and two messages can be equal.
        So the chat is rendered again, with a unique number in place of each text.
        """
        marked = list(messages)
        expected = set()
        for index, message in enumerate(messages):
            if message["content"] and not message.get("tool_calls"):  # many templates omit the text beside tool calls
                marked[index] = message | {"content": f"{self._marker}{index:06}"}
                expected.add(index)
        try:
            prompt = self._marked.apply(marked, options)
        except ApiError:  # the template depends on the text, so this test is inconclusive
            return None
        shown = {int(index) for index in re.findall(self._marker + r"(\d{6})", prompt)}
        return min(expected - shown, default=None)


def thinking_switches(enabled: bool) -> Json:
    """The two kwargs by which most chat templates switch reasoning on and off."""
    return {"enable_thinking": enabled, "thinking": enabled}


def _join_later_instructions(messages: list[Json], roles: set[str]) -> list[Json]:
    """Merges each later message of these roles into the previous one, or into the user's turn if after an answer.

    Agents add such a message every turn. Moving it to the start of the prompt would invalidate the prefix cache.
    """
    turns = [messages[:1]]
    for previous, message in pairwise(messages):
        turn_role = turns[-1][0]["role"]
        if message["role"] in roles and turn_role == "assistant":
            turns.append([message | {"role": "user"}])
        elif message["role"] in roles or (previous["role"] in roles and message["role"] == turn_role == "user"):
            turns[-1].append(message)
        else:
            turns.append([message])

    def join(turn: list[Json]) -> Json:
        return turn[0] | {"content": "\n\n".join(each["content"] for each in turn if each["content"])}

    return [join(turn) if len(turn) > 1 else turn[0] for turn in turns]


def _with_system_in_first_question(messages: list[Json]) -> list[Json]:
    system, *rest = messages
    if system["role"] != "system":
        return messages
    if not rest or rest[0]["role"] != "user":
        return [system | {"role": "user"}, *rest]
    return [rest[0] | {"content": f"{system['content']}\n\n{rest[0]['content']}"}, *rest[1:]]


def _with_system_in_last_question(messages: list[Json]) -> list[Json]:
    """Mistral's older templates move the system text to the last user message, but drop it if a tool result follows."""
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not questions:
        return messages
    system, question = messages[0], messages[questions[-1]]
    moved = [system | {"content": ""}, *messages[1:]]
    moved[questions[-1]] = question | {"content": f"{system['content']}\n\n{question['content']}"}
    return moved


def _with_instructions(messages: list[Json], instructions: str) -> list[Json]:
    if not instructions:
        return messages
    first = messages[0]
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]
